#pragma once

#include "codegen/ScanProblem.h"
#include "codegen/cpu/CpuBackend.h"

namespace lfc::codegen {

/// Of a key and of a value. A strip of such a state still fits a thread's stack and second cache.
constexpr unsigned largestCpuScanSize = 1024;

int64_t cpuScanWorkspaceBytes(const ScanProblem &problem, const HostDescription &host);

/// A scan, a delta rule or a gradient of one, as kernels to run in order. All take the problem's
/// tensors, and then the workspace.
llvm::SmallVector<CpuKernel> emitCpuScan(mlir::ModuleOp module, mlir::Location location,
                                         llvm::StringRef name, const ScanProblem &problem,
                                         const HostDescription &host);

} // namespace lfc::codegen
