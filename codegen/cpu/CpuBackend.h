#pragma once

#include "codegen/targets/Target.h"

#include "mlir/IR/BuiltinOps.h"

namespace lfc::codegen {

void registerCpuBackend(mlir::DialectRegistry &registry);

/// Compiles the kernels of CpuKernels.h to a shared object, in which each has the host's calling
/// convention (see Artifact.fbs). It consumes the module, and reports failure as a diagnostic.
/// With `stopsAtIr` it returns LLVM IR instead.
mlir::FailureOr<std::string> compileHostLibrary(mlir::ModuleOp module, const HostDescription &host,
                                                bool stopsAtIr);

} // namespace lfc::codegen
