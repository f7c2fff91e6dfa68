// From a `gpu.module` of kernels (see GpuKernel.h) to code. Each leaves the module as it is, and
// reports failure as a diagnostic.

#pragma once

#include "codegen/targets/Target.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace lfc::codegen {

/// Registers the dialects, extensions and translations that the back ends need.
void registerGpuBackends(mlir::DialectRegistry &registry);

/// By the target's route: cubins, through NVVM and ptxas, or linked code objects, through ROCDL.
/// The modules are compiled side by side.
mlir::FailureOr<std::vector<std::string>>
compileThroughLlvm(llvm::ArrayRef<mlir::gpu::GPUModuleOp> modules, const Target &target,
                   KernelForm form);
/// What is left to do once a module is lowered. It loads no dialect, so any thread may run it.
using Assembly = std::function<mlir::FailureOr<std::string>()>;
/// Those two routes. Unlike all else here they lower the module in place.
mlir::FailureOr<Assembly> compileNvvm(mlir::gpu::GPUModuleOp, const Target &, KernelForm);
mlir::FailureOr<Assembly> compileRocdl(mlir::gpu::GPUModuleOp, const Target &, KernelForm);
void lowerSimtToNvvm(mlir::gpu::GPUModuleOp module, const GpuDescription &gpu);
/// `simt.pack`, for both.
mlir::Value packWord(mlir::ImplicitLocOpBuilder &b, mlir::Value low, mlir::Value high);

/// The CUDA toolkit's folder: `CUDA_HOME`, or else the one this build found. Empty without either.
std::string cudaToolkitPath();

/// One self-contained file of CUDA-like C++, for a vendor's compiler.
mlir::FailureOr<std::string> printGpuSource(mlir::gpu::GPUModuleOp module, const Target &target);

/// A host library in which each kernel has the host's calling convention (see Artifact.fbs), with
/// blocks for work items: the kernels printed as C++, and compiled against the emulation shim.
mlir::FailureOr<std::string> compileEmulated(mlir::gpu::GPUModuleOp module, const Target &target);

} // namespace lfc::codegen
