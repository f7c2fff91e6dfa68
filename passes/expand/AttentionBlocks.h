#pragma once

#include "dialects/dist/Mesh.h"

namespace lfc::passes {

/// Makes the blocks that a rank computes of a sharded attention, or of its gradient.
class AttentionBlocks {
public:
  /// Where a block's queries and keys begin in the sequence, for each rank on the ring. Empty for a
  /// block that has the whole sequence.
  using Starts = llvm::SmallVector<std::pair<int64_t, int64_t>>;

  /// `op` has a `dist.block_of`.
  AttentionBlocks(graph::GraphBuilder &builder, const dist::Mesh &mesh, mlir::Operation *op);

  graph::AttentionAttr getSettings() const { return settings; }

  /// The op's results on these operands, which are the op's own up to `random`. On every rank, the
  /// keys are the queries themselves, or on every rank they all lie before them.
  llvm::SmallVector<graph::Tensor> compute(llvm::ArrayRef<graph::Tensor> operands,
                                           const Starts &starts);

  /// This rank's row of an i32 table that has one for each rank on the ring.
  graph::Tensor ownRow(llvm::ArrayRef<int32_t> table);

private:
  graph::Tensor originOf(graph::Tensor query, const Starts &starts);

  graph::GraphBuilder &b;
  const dist::Mesh &mesh;
  dist::Sharding sharding;
  graph::AttentionAttr settings;
  mlir::Value random, spans;
  int64_t wholeHeads, wholeLength;
};

/// Joins the outputs of blocks with the same queries, each given as {output, lse}. A null output is
/// zero, and the first lse must be finite. Unless there is one block, the result is f32.
llvm::SmallVector<graph::Tensor>
mergeBlocks(llvm::ArrayRef<llvm::SmallVector<graph::Tensor>> blocks);

/// A causal attention's results, or with six operands its gradient's, where the sequence is dealt
/// in zigzag over the mesh's ring.
llvm::SmallVector<graph::Tensor> ringAttention(AttentionBlocks &blocks, const dist::Mesh &mesh,
                                               llvm::ArrayRef<graph::Tensor> operands);

} // namespace lfc::passes
