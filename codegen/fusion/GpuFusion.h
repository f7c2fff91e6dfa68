#pragma once

#include "codegen/gpu/GeneratedKernels.h"
#include "dialects/exec/Exec.h"

namespace lfc::codegen {

/// Its arguments are as `KernelPlan::argumentTypes` has them.
GpuKernel emitGpuFusion(const KernelSite &site, exec::KernelOp kernel);

} // namespace lfc::codegen
