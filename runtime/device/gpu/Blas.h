#pragma once

#include "runtime/device/gpu/base/KernelLibrary.h"

namespace lfc::runtime::gpu {

/// For `Gemm`: any BLAS in the manner of cuBLAS, bound by the target's description.
std::unique_ptr<KernelLibrary> openBlas(const Gpu &gpu);

} // namespace lfc::runtime::gpu
