// From a `gpu.module` of kernels (see GpuKernel.h) to code. Each leaves the module as it is, and
// reports failure as a diagnostic.

#pragma once

#include "codegen/targets/Target.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

#include <string>

namespace lfc::codegen {

/// Registers the dialects, extensions and translations that the back ends need.
void registerGpuBackends(mlir::DialectRegistry &registry);

/// A cubin, through NVVM and ptxas.
mlir::FailureOr<std::string> compileCubin(mlir::gpu::GPUModuleOp module, const Target &target);

/// The PTX that `compileCubin` hands to ptxas.
mlir::FailureOr<std::string> compilePtx(mlir::gpu::GPUModuleOp module, const Target &target);

/// A linked code object, through ROCDL. It needs nothing of AMD's.
mlir::FailureOr<std::string> compileHsaco(mlir::gpu::GPUModuleOp module, const Target &target);

/// The optimised LLVM IR of these two routes.
mlir::FailureOr<std::string> printNvvmIr(mlir::gpu::GPUModuleOp module, const Target &target);
mlir::FailureOr<std::string> printRocdlIr(mlir::gpu::GPUModuleOp module, const Target &target);

/// The CUDA toolkit's folder: `CUDA_HOME`, or else the one this build found. Empty without either.
std::string cudaToolkitPath();

/// One self-contained file of CUDA-like C++, for a vendor's compiler.
mlir::FailureOr<std::string> printGpuSource(mlir::gpu::GPUModuleOp module, const Target &target);

/// A host library in which each kernel has the host's calling convention (see Artifact.fbs), with
/// blocks for work items: the kernels printed as C++, and compiled against the emulation shim.
mlir::FailureOr<std::string> compileEmulated(mlir::gpu::GPUModuleOp module, const Target &target);

} // namespace lfc::codegen
