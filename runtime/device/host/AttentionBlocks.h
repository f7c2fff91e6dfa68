// What attention's forward and backward passes share.
//
// Scores are made a block at a time, and transposed: k q^T. Keys and values are then only ever the
// left operand of a matmul, which is read where it lies, in either orientation. A block of queries
// is transposed once, and meets every block of keys that it can see.

#pragma once

#include "runtime/device/host/Command.h"
#include "runtime/device/host/Matrix.h"

#include <algorithm>
#include <array>
#include <utility>

namespace lfc::runtime::host {

/// A [batch, sequence, heads, size] tensor.
class Heads {
public:
  Heads(const schema::View &view, std::byte *arena)
      : size(view.shape()->Get(3)), first(matrixOf(view, arena, 1)),
        rowStride(view.strides()->Get(0)), headStride(view.strides()->Get(2)) {}

  /// One head's vectors, from a position on.
  Matrix at(int64_t row, int64_t head, int64_t position) const {
    return from(first, position, row * rowStride + head * headStride);
  }

  const int64_t size;

private:
  Matrix first;
  int64_t rowStride, headStride;
};

/// Up to `blockQueries` positions of one head.
struct QueryBlock {
  int64_t row, head, first, count;
};

struct KeyRange {
  int64_t begin, end;

  int64_t count() const { return end - begin; }
  bool holds(int64_t key) const { return begin <= key && key < end; }
};

/// Hands out consecutive pieces of a thread's scratch memory.
class ScratchCursor {
public:
  explicit ScratchCursor(float *scratch) : next(scratch) {}

  float *take(int64_t floats) { return std::exchange(next, next + floats); }

private:
  float *next;
};

class AttentionBlocks {
public:
  AttentionBlocks(const schema::Attention &attention, const Context &context);

  /// How many of the queries the command's extent leaves it.
  int64_t length() const { return share.of(sequence); }
  int64_t blocksPerHead() const { return divideUp(length(), blockQueries); }
  int64_t queryBlocks() const { return batch * heads * blocksPerHead(); }
  /// By row, then head, then position.
  QueryBlock queryBlock(int64_t index) const;
  float *lseOf(const QueryBlock &queries) const;

  /// The keys within `limits` that any of the queries sees; perhaps none.
  KeyRange visibleKeys(const QueryBlock &queries, KeyRange limits) const;

  /// Cuts a range at the multiples of `blockKeys`, and leaves out a gap that all the queries have.
  template <typename Body>
  void forEachBlock(const QueryBlock &queries, KeyRange keys, const Body &body) const {
    KeyRange gap = commonGap(queries);
    for (int64_t begin = keys.begin, end = 0; begin < keys.end; begin = end) {
      end = std::min(keys.end, roundUp(begin + 1, blockKeys));
      KeyRange own{gap.holds(begin) ? gap.end : begin, gap.holds(end - 1) ? gap.begin : end};
      if (own.count() > 0)
        body(own);
    }
  }

  /// Writes the queries' vectors of a tensor as [size, blockQueries], padded with zeros.
  void gatherColumns(const Heads &tensor, const QueryBlock &queries, float *columns) const;
  /// The keys' vectors of k or v, in f32. `scratch` holds blockKeys x paddedSize.
  Matrix keyRows(const Heads &tensor, const QueryBlock &queries, KeyRange keys,
                 float *scratch) const;

  /// block[key, query] = rows[key, :] . columns[:, query]
  void multiplyIntoBlock(Matrix rows, int64_t size, KeyRange keys, const float *columns,
                         const QueryBlock &queries, float *block) const;
  /// columns[:, query] += the sum over keys of block[key, query] x rows[key, :]
  void addToColumns(Matrix rows, int64_t size, KeyRange keys, const float *block,
                    const QueryBlock &queries, float *columns) const;
  struct SampleBounds {
    std::array<int32_t, blockQueries> first, end, gapFirst, gapEnd;
    std::array<float, blockQueries> gapLength;
  };
  /// Adds the mask to a block of scores, with `bounds` for samples and chunks, and draws its
  /// dropout into `keep`.
  ScoreBlock describeScores(float *scores, const QueryBlock &queries, KeyRange keys, float *keep,
                            SampleBounds &bounds) const;
  /// For a causal query's scores of the last `keys` keys that it sees.
  ScoreRow describeRow(float *scores, const QueryBlock &query, int64_t keys) const {
    return {scores, keys, scale, softcap,
            alibi ? slopeOf(query.head + readOrigin(query.row).head) : 0};
  }

  static constexpr int64_t blockFloats = blockKeys * blockQueries;

  const VectorRoutines &routines;
  const Heads q, k, v, out;
  const int64_t batch, sequence, keyCount, heads, kvHeads;
  /// Room for a vector of any of the tensors: values are no wider than keys.
  const int64_t paddedSize;

private:
  /// Where the tensors begin in the whole attention.
  struct Origin {
    int32_t row = 0, head = 0, query = 0, key = 0;

    /// What to add to a query's position, to compare it with a key's.
    int64_t lead() const { return int64_t{query} - key; }
  };
  /// It is in the arena, and may differ each time that the command runs.
  Origin readOrigin(int64_t row) const;
  /// A query's span, as this block numbers its keys.
  struct Sample {
    KeyRange keys, gap;
    int64_t number;
  };
  /// Whether each query has a `Sample` that bounds its keys.
  bool hasBounds() const { return spans || chunk > 0; }
  /// Its keys are only those of its chunk. With long spans, they are also those within the window.
  /// Both pass over a gap.
  Sample sampleOf(int64_t row, int64_t query, const Origin &place) const;
  KeyRange commonGap(const QueryBlock &queries) const;
  void drawDropout(const QueryBlock &queries, KeyRange keys, const Origin &place,
                   float *keep) const;
  /// Of a head of the whole attention.
  float slopeOf(int64_t head) const;

  const int64_t wholeHeads, wholeLength;
  float *lse;
  float scale, dropout, softcap;
  bool causal, cached, alibi;
  /// The whole sequence where there is no window.
  int64_t window;
  /// 0 for none.
  int64_t chunk;
  const std::byte *random, *origin, *spans;
  int64_t spanWords, longest;
  bool hasLongSpans;
  Share share;
};

std::unique_ptr<Command> prepareDecodeAttention(const schema::Attention &attention,
                                                const Context &context);

} // namespace lfc::runtime::host
