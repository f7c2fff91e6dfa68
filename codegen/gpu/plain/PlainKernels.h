// Matmuls and attention with no tensor cores: for f32, and as the reference that the tensor-core
// kernels are checked against. Operands are described and passed as in GeneratedKernels.h.

#pragma once

#include "codegen/gpu/GeneratedKernels.h"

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

struct AttentionProblem {
  mlir::MemRefType q, k, v, out;
  float scale = 1;
  bool causal = true;
  int64_t window = 0;
  float dropout = 0;
  /// Those of the attention that this one is a block of; 0 where there is no origin.
  int64_t wholeHeads = 0, wholeLength = 0;
  /// Whether a sequence is packed from several samples, none of which sees another.
  bool packed = false;
  /// Whether the keys are a KV cache, and each sequence has an origin. Such an attention has no
  /// gradient.
  bool cached = false;
  float softcap = 0; ///< 0 for none
  bool alibi = false;
  /// As `Attention` in Artifact.fbs has them. These kernels take no gap in a sample.
  int64_t spanWords = 2, longest = 0;
};

/// Arguments: q, k, v, [random], [origin], [spans], out, lse. `random` is a `RandomState` as 8 x
/// i32, present where dropout is not 0. `origin` is 4 x i32, present where `wholeLength` is not 0.
/// `spans`, for packed sequences, is i32 [batch, length, 2] over the whole length: where each
/// token's sample begins and ends.
GpuKernel emitAttentionKernel(const KernelSite &site, const AttentionProblem &problem);

struct AttentionGradProblem {
  AttentionProblem forward;
  mlir::MemRefType dOut, dq, dk, dv;
};

/// Kernels to run in order, named `site.name` and a suffix. All take the same arguments:
/// q, k, v, [random], [origin], [spans], out, lse, d_out, dq, dk, dv, and a scratch tensor of lse's
/// type.
llvm::SmallVector<GpuKernel> emitAttentionGradKernels(const KernelSite &site,
                                                      const AttentionGradProblem &problem);

} // namespace lfc::codegen
