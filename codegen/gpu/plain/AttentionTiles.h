// What attention's forward and backward kernels share.
//
// A block owns a tile of queries (or of keys) and walks over the tiles of the other that the mask
// lets it meet, so scores exist only a tile at a time. Every output element has one owner: there
// are no atomics. A head too wide for the registers is split into slices, each with its own block.

#pragma once

#include "codegen/gpu/attention/AttentionFrame.h"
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

class AttentionTiles {
public:
  /// Takes the arguments of `AttentionProblem::operands` from the kernel, for `site`.
  AttentionTiles(const KernelSite &site, KernelBuilder &kernel, const AttentionProblem &problem);

  /// Says which sequence the block works on, before any of the masks or scores below.
  void enter(Expr batch) { frame.emplace(kernel, problem, arguments, batch); }

  /// The sequence, head and tile of queries, and the slice, of a block that owns queries.
  struct QueryBlock {
    Expr batch, head, kvHead;
    TileAxis queries, slice;
  };
  static int64_t queryBlockCount(const AttentionSizes &sizes, const HeadSlicing &slicing);
  QueryBlock queryBlock(const HeadSlicing &slicing);
  TileAxis sliceColumns(const HeadSlicing &slicing, Expr slice);

  /// Walks over the tiles of keys that `queries` see, carrying `variables`.
  void forEachKeyTile(const TileAxis &queries, llvm::ArrayRef<Exprs *> variables,
                      llvm::function_ref<void(TileAxis keys)> body);
  /// Walks over each of a KV head's heads, and the tiles of queries that see `keys`.
  void forEachQueryTile(Expr kvHead, const TileAxis &keys, llvm::ArrayRef<Exprs *> variables,
                        llvm::function_ref<void(Expr head, TileAxis queries)> body);

  /// Each row of `a` among `queries` times each row of `b` among `keys`.
  Tile dotProducts(const Matrix &a, const Matrix &b, const TileAxis &queries, const TileAxis &keys);
  /// What the softmax takes: minus infinity where masked or outside the sequence. `derivatives`
  /// gets that of each by its q . k.
  Tile scores(Expr head, const TileAxis &queries, const TileAxis &keys,
              Tile *derivatives = nullptr);
  /// What dropout multiplies each probability by.
  Tile dropoutFactors(Expr head, const TileAxis &queries, const TileAxis &keys);
  /// sums += weights x values.
  void addWeighted(Tile &sums, const Tile &weights, const Matrix &values);

  /// Where a query's entry lies in lse.
  Expr lseIndex(Expr head, Expr query) const {
    return frame->lseIndex(toWord(head), toWord(query));
  }

  const AttentionSizes sizes;
  const AttentionArguments arguments;
  HeadTensor q, k, v, out;

private:
  void declareStaging();

  KernelBuilder &kernel;
  const AttentionProblem &problem;
  int64_t warpWidth;
  std::optional<AttentionFrame> frame;
  mlir::Value tileStaging, panelStaging;
};

} // namespace lfc::codegen
