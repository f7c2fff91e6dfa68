// Attention's backward pass on tensor cores. With p = exp(scores - lse), m for dropout's factors,
// and f' for the score function's derivative:
//
//   delta = rowsum(d_out * out)        ds = scale * f' * p * (m * (d_out v^T) - delta)
//   dv = (m * p)^T d_out               dk = ds^T q               dq = ds k
//
// dk and dv sum over queries and dq over keys. So that the order of every sum is fixed, two sweeps
// each work out ds for themselves: seven matmuls, where atomic additions to dq would need five.
//
// A first kernel leaves delta in the workspace, and the `Reach` of each tile of queries. From those
// a block that owns keys finds the tiles that see them, so a mask need not be inverted.

#pragma once

#include "codegen/tiles/attention/AttentionKernel.h"

namespace lfc::codegen::tiles {

struct AttentionBackward {
  AttentionBackward(AttentionGradProblem gradient, const OperandFacts &facts,
                    const GpuDescription &gpu);

  /// Of the sweep that owns keys, and of the one that owns queries.
  SweepShape keyShape() const;
  SweepShape queryShape() const;

  /// The workspace has the parts' dk and dv, if there are several, then the reaches, then delta.
  int64_t firstReach() const;
  int64_t firstDelta() const;
  int64_t workspaceFloats() const;

  /// Kernels to run in order, with the arguments of an `AttentionKernel`.
  llvm::SmallVector<GpuKernel> emit(const KernelSite &site, const Tiling &ofKeys,
                                    const Tiling &ofQueries) const;

  AttentionGradProblem gradient;
  OperandFacts facts;
  /// Where there are too few KV heads to fill the GPU, each one's group of heads is cut into so
  /// many parts, and a last kernel adds their dk and dv.
  int64_t parts = 1;
};

} // namespace lfc::codegen::tiles
