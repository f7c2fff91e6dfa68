// Kernels for the CPU, as functions of their flat memrefs and a range of work items, (begin, end).

#pragma once

#include "codegen/targets/Target.h"
#include "dialects/exec/Exec.h"

namespace lfc::codegen {

struct CpuKernel {
  mlir::func::FuncOp function;
  int64_t workItems = 0;
};

/// Adds an empty kernel to `module`, and moves `b` into it.
mlir::func::FuncOp beginCpuKernel(mlir::ImplicitLocOpBuilder &b, mlir::ModuleOp module,
                                  llvm::StringRef name, llvm::ArrayRef<mlir::MemRefType> memrefs);

/// Its memrefs are as `KernelPlan::argumentTypes` has them.
CpuKernel emitCpuFusion(mlir::ModuleOp module, exec::KernelOp kernel, const HostDescription &host);

/// Its memrefs are the op's operands.
CpuKernel emitCpuScatterAdd(mlir::ModuleOp module, llvm::StringRef name, exec::ScatterAddOp op,
                            const HostDescription &host);

CpuKernel emitCpuScatter(mlir::ModuleOp module, llvm::StringRef name, exec::ScatterOp op);
CpuKernel emitCpuDispatch(mlir::ModuleOp module, llvm::StringRef name, exec::DispatchOp op);

void registerCpuBackend(mlir::DialectRegistry &registry);

/// Compiles such kernels to a shared object, in which each has the host's calling convention (see
/// Artifact.fbs). It consumes the module, and reports failure as a diagnostic.
mlir::FailureOr<std::string> compileHostLibrary(mlir::ModuleOp module, const HostDescription &host,
                                                KernelForm form);

} // namespace lfc::codegen
