// The inner loops of matmuls and attention, on blocks that fit in a core's caches.
//
// They are compiled once for each instruction set. So that the linker never hands AVX-512 code to
// a caller on another processor, this header defines no function, and the rest of the folder has
// only internal linkage and calls no inline function of the standard library.

#pragma once

#include <cstddef>
#include <cstdint>

namespace lfc::runtime::host {

/// Rows of f32 or bf16 that start `stride` elements apart.
struct Matrix {
  std::byte *data = nullptr;
  int64_t stride = 0;
  bool isBf16 = false;
};

/// Memory that will be read soon, and that a matmul fetches a line at a time as it computes.
struct Lookahead {
  const std::byte *row = nullptr;
  int64_t rowBytes = 0, strideBytes = 0, rowsLeft = 0, position = 0;
};

/// c = a x b [+ bias] [+ c], in f32. Each element's terms are added in the order of k.
struct BlockMatmul {
  int64_t m, n, k;
  /// One of the two strides is 1.
  const float *a;
  int64_t aRowStride, aDepthStride;
  /// Panels of `tileColumns` columns. Rows may be read up to the next multiple of `lanes`.
  const float *b;
  int64_t bRowStride, bPanelStride;
  float *c;
  int64_t cRowStride;
  bool accumulate = false;
  const float *bias = nullptr;
  Lookahead *lookahead = nullptr;
};

/// c += a x b, or a x b^T, for so few rows that reading b once is most of the cost.
struct ThinMatmul {
  int64_t m, n, k;
  const float *a;
  int64_t aRowStride;
  Matrix b;
  bool transposesB;
  float *c;
  int64_t cRowStride;
};

/// One query's scores of some keys.
struct ScoreRow {
  float *scores;
  int64_t keys;
  float scale;
  /// As `ScoreBlock` has them. The query lies at the last key.
  float softcap, slope;
};

/// A block of scores has a row for each key and a column for each of this many queries. A lane
/// thus follows one query, and a softmax needs no sums across lanes.
constexpr int64_t blockQueries = 48;
constexpr int64_t blockKeys = 96;

struct ScoreBlock {
  float *scores;
  int64_t keys;
  /// How many of the columns are in use.
  int64_t queries;
  float scale;
  /// The query of column i sees the key of row j if firstVisible <= i - j < endVisible.
  int32_t firstVisible, endVisible;
  /// Null, or dropout's factor for each score.
  const float *keep;
  /// Null, or for each column the rows from and before which its query may see.
  const int32_t *firstKeys, *endKeys;
  /// Null, or likewise the rows that it does not see, and how much nearer that brings those before.
  const int32_t *gapFirst, *gapEnd;
  const float *gapLength;
  /// 0 for none.
  float softcap;
  /// ALiBi's. The query of column i lies `lead` + i - j after the key of row j.
  float slope, lead;
};

struct DropoutBlock {
  uint64_t key;
  uint32_t step;
  float share;
  /// For each column, its first score's index in the site's tensor.
  const uint64_t *firstIndices;
};

/// For an instruction that multiplies pairs of bf16 and adds both terms to an f32. A *pair* is two
/// neighbours along k, in the place of one f32, so blocks of pairs are laid out as those of f32
/// are. An odd k ends with a zero. Sources are bf16, and `rows` and `columns` are theirs.
struct PairRoutines {
  int64_t tileRows, tileColumns;

  /// Its k counts pairs. Subnormal operands and sums are taken for zero.
  void (*multiply)(const BlockMatmul &matmul);
  /// Pairs neighbouring rows, into dense panels of `width` columns, which is whole vectors.
  void (*pairRows)(Matrix source, float *panels, int64_t width, int64_t rows, int64_t columns);
  /// These pair neighbouring columns.
  void (*copy)(Matrix source, Matrix target, int64_t rows, int64_t columns);
  void (*transpose)(Matrix source, Matrix target, int64_t rows, int64_t columns);
};

struct VectorRoutines {
  const char *name;
  int64_t lanes;
  /// The part of a matmul that is held in registers.
  int64_t tileRows, tileColumns;

  void (*multiply)(const BlockMatmul &matmul);
  void (*multiplyThin)(const ThinMatmul &matmul);
  /// Both convert between types. `rows` and `columns` are the source's.
  void (*copy)(Matrix source, Matrix target, int64_t rows, int64_t columns);
  void (*transpose)(Matrix source, Matrix target, int64_t rows, int64_t columns);
  /// Cuts rows into panels of `tileColumns` columns, each dense.
  void (*packPanels)(Matrix source, float *panels, int64_t rows, int64_t columns);

  /// Writes 0 or 1 / (1 - share) for each score.
  void (*drawDropout)(const DropoutBlock &dropout, int64_t keys, int64_t queries, float *keep);
  /// A step of the online softmax. Turns scores into weights relative to the new `maxima`, and
  /// rescales the `sums` and the `size` rows of `outputs` to match.
  void (*advanceSoftmax)(const ScoreBlock &block, float *maxima, float *sums, float *outputs,
                         int64_t size);
  /// Turns scores into probabilities, and returns their log-sum-exp. It overwrites the rest of
  /// their last vector.
  float (*takeSoftmax)(const ScoreRow &row);
  /// Turns scores into probabilities after dropout, and the `gradients` of those into the gradients
  /// of q k^T. A query's `delta` is the dot product of its output with that output's gradient.
  void (*differentiateSoftmax)(const ScoreBlock &block, const float *lse, const float *delta,
                               float *gradients);

  /// Null where bf16 is widened to f32 before it is multiplied.
  const PairRoutines *pairs = nullptr;
};

/// SSE2 or NEON.
extern const VectorRoutines baselineRoutines;
extern const VectorRoutines avx2Routines;
extern const VectorRoutines avx512Routines;
extern const PairRoutines avx512Pairs;

} // namespace lfc::runtime::host
