// What attention's forward and backward kernels share.
//
// A block owns a tile of queries (or of keys) and walks over the tiles of the other that the mask
// lets it meet, so scores exist only a tile at a time. Every output element has one owner: there
// are no atomics. A head too wide for the registers is split into slices, each with its own block.

#pragma once

#include "codegen/gpu/plain/TileMatmul.h"

namespace lfc::codegen {

/// A thread holds this many queries by this many keys; four keys are one call of Philox.
constexpr int64_t scoresPerSide = 4;
constexpr int64_t scoreExtent = scoresPerSide * tileSide;

/// How the vectors of keys, or of values, are shared among blocks.
struct HeadSlicing {
  explicit HeadSlicing(int64_t size);

  int64_t size, slices;
  /// The columns of a slice that a thread holds.
  int64_t count;
};

struct AttentionSizes {
  explicit AttentionSizes(const AttentionProblem &problem);

  int64_t batch, sequence, heads, kvHeads;
  /// The heads that share a KV head, under GQA.
  int64_t group;
  int64_t sequenceTiles;
  HeadSlicing keys, values;
};

/// A [batch, sequence, heads, size] argument.
struct HeadTensor {
  mlir::Value array;
  mlir::MemRefType type;

  /// The [sequence, size] matrix of one head.
  Matrix at(Expr batch, Expr head) const;
};

/// The operands that every attention kernel starts with: q, k, v, [random], [origin], [spans], out,
/// lse.
llvm::SmallVector<mlir::MemRefType> forwardOperands(const AttentionProblem &problem);

class AttentionTiles {
public:
  /// Takes the arguments of `forwardOperands` from `kernel`.
  AttentionTiles(KernelBuilder &kernel, const AttentionProblem &problem);

  /// The sequence, head and tile of queries, and the slice, of a block that owns queries.
  struct QueryBlock {
    Expr batch, head, kvHead;
    TileAxis queries, slice;
  };
  static int64_t queryBlockCount(const AttentionSizes &sizes, const HeadSlicing &slicing);
  QueryBlock queryBlock(const HeadSlicing &slicing);
  TileAxis sliceColumns(const HeadSlicing &slicing, Expr slice);

  /// Walks over the tiles of keys that `queries` see, carrying `variables`.
  void forEachKeyTile(Expr batch, const TileAxis &queries, llvm::ArrayRef<Exprs *> variables,
                      llvm::function_ref<void(TileAxis keys)> body);
  /// Walks over the tiles of queries that see `keys`.
  void forEachQueryTile(Expr batch, const TileAxis &keys, llvm::ArrayRef<Exprs *> variables,
                        llvm::function_ref<void(TileAxis queries)> body);

  /// Each row of `a` among `queries` times each row of `b` among `keys`.
  Tile dotProducts(const Matrix &a, const Matrix &b, const TileAxis &queries, const TileAxis &keys);
  /// What the softmax takes: minus infinity where masked or outside the sequence. `derivatives`
  /// gets that of each by its q . k.
  Tile scores(Expr batch, Expr head, const TileAxis &queries, const TileAxis &keys,
              Tile *derivatives = nullptr);
  /// What dropout multiplies each probability by.
  Tile dropoutFactors(Expr batch, Expr head, const TileAxis &queries, const TileAxis &keys);
  /// sums += weights x values.
  void addWeighted(Tile &sums, const Tile &weights, const Matrix &values);

  /// Where a query's entry lies in lse.
  Expr lseIndex(Expr batch, Expr head, Expr query) const;

  const AttentionSizes sizes;
  HeadTensor q, k, v, out;
  mlir::Value lse;

private:
  bool isBlock() const { return problem.wholeLength != 0; }
  /// Whether dropout goes by the spans' numbers, and not by where a token lies.
  bool hasNumbers() const { return problem.spanWords > 2; }
  /// How many of this block's keys or queries lie before a place in the whole, were they endless.
  static Expr countBefore(Expr place, Expr origin) { return max(place, origin) - origin; }

  /// The keys or queries [begin, end) of this block.
  struct Reach {
    Expr begin, end;
  };
  Expr spanWord(Expr batch, Expr token, Expr ownOrigin, int word);
  /// Narrows `reach` to the samples of this block's tokens `first` to `last`. Those count from
  /// `ownOrigin` in the whole, and the reach from `otherOrigin`.
  void keepToSamples(Reach &reach, Expr batch, Expr first, Expr last, Expr ownOrigin,
                     Expr otherOrigin);

  Expr slopeOf(Expr head);
  Exprs uniformsAt(Expr counter);
  Exprs uniformsFrom(Expr element);
  void declareStaging();

  KernelBuilder &kernel;
  const AttentionProblem &problem;
  /// The first words of the `RandomState`; empty without dropout.
  Exprs random;
  /// Where the tensors begin in the whole attention. Without an origin these zeros fold away.
  struct {
    Expr sequence, head, query, key;
  } origin;
  mlir::Value places, spans;
  mlir::Value tileStaging, panelStaging;
};

} // namespace lfc::codegen
