// Matmuls and attention with no tensor cores: for f32, and as the reference that the tensor-core
// kernels are checked against. Operands are described and passed as in GeneratedKernels.h.

#pragma once

#include "codegen/gpu/GeneratedKernels.h"
#include "codegen/gpu/attention/AttentionProblem.h"

namespace lfc::codegen {

struct GemmProblem {
  mlir::MemRefType a, b, c;
  mlir::MemRefType bias; ///< may be null
  bool transposeA = false;
  bool transposeB = false;
  bool accumulate = false;
  /// For a batch of matmuls.
  mlir::MemRefType addend; ///< may be null
  float scale = 1, addendScale = 1;
};

/// Arguments: a, b, [bias], [addend], c.
GpuKernel emitGemmKernel(const KernelSite &site, const GemmProblem &problem);

/// All four are dense. Only a matmul that sums rows accumulates, and only the other kind
/// transposes b.
struct GroupedGemmProblem {
  mlir::MemRefType a, b, c, offsets;
  bool transposeB = false, sumsRows = false, accumulate = false;
};

/// Arguments: a, b, offsets, c.
GpuKernel emitGroupedGemmKernel(const KernelSite &site, const GroupedGemmProblem &problem);

/// Arguments: those of `AttentionProblem::operands`.
GpuKernel emitAttentionKernel(const KernelSite &site, const AttentionProblem &problem);

/// Kernels to run in order, named `site.name` and a suffix. All take the same arguments: those of
/// `AttentionGradProblem::operands`, and a scratch tensor of lse's type.
llvm::SmallVector<GpuKernel> emitAttentionGradKernels(const KernelSite &site,
                                                      const AttentionGradProblem &problem);

} // namespace lfc::codegen
