// Each of these throws InputError in a build that lacks the library.

#pragma once

#include "runtime/device/gpu/base/KernelLibrary.h"

namespace lfc::runtime::gpu {

/// For `Gemm`.
std::unique_ptr<KernelLibrary> openCublasLt(const Gpu &gpu, Tuner &tuner);

/// For `GroupedGemm`, by kernels that are part of this program. With `besideCollectives`, other
/// kernels may hold some of the multiprocessors.
std::unique_ptr<KernelLibrary> openCutlass(const Gpu &gpu, bool besideCollectives);

/// For `Attention` and `AttentionGrad`. Where a command has `spans`, the layout of its lse is
/// private to the two passes.
std::unique_ptr<KernelLibrary> openCudnn(const Gpu &gpu, Tuner &tuner, bool deterministic);

} // namespace lfc::runtime::gpu
