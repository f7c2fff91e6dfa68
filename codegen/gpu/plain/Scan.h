#pragma once

#include "codegen/ScanProblem.h"
#include "codegen/gpu/KernelBuilder.h"

namespace lfc::codegen {

/// A scan or its gradient, a token at a time: kernels to run in order, named `site.name` and a
/// suffix. All take the problem's tensors, and then any workspace.
llvm::SmallVector<GpuKernel> emitPlainScan(const KernelSite &site, const ScanProblem &problem);

} // namespace lfc::codegen
