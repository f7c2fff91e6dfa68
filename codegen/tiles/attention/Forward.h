// Attention's forward pass on tensor cores, as FlashAttention-2 has it.
//
// Decoding has too few queries to fill a tile or the GPU, and its time goes to reading the KV
// cache. So the heads that share a KV head become the rows of one tile, and the keys are split
// among blocks, whose results a second kernel combines.

#pragma once

#include "codegen/tiles/attention/AttentionKernel.h"

namespace lfc::codegen::tiles {

struct AttentionForward {
  AttentionForward(AttentionProblem problem, const OperandFacts &facts, const GpuDescription &gpu);

  SweepShape shape() const;
  /// Each split's outputs, and then its lse.
  int64_t workspaceFloats() const;
  /// Kernels to run in order, with the arguments of an `AttentionKernel`.
  llvm::SmallVector<GpuKernel> emit(const KernelSite &site, const Tiling &tiling) const;

  AttentionProblem problem;
  OperandFacts facts;
  /// The heads in a matrix of scores. Its row r is of query r / packedHeads.
  int64_t packedHeads = 1;
  int64_t splits = 1;
};

} // namespace lfc::codegen::tiles
