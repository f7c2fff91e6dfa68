#pragma once

#include "codegen/targets/Target.h"
#include "dialects/exec/Exec.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace lfc::codegen {

/// Registers what emitting and compiling kernels needs, for every target.
void registerBackends(mlir::DialectRegistry &registry);

bool hasForm(const Target &target, KernelForm form);

/// The code of an artifact: each distinct kernel that its commands need, emitted once.
class KernelLibrary {
public:
  struct Kernel {
    std::string name;
    int64_t grid = 0;
    int64_t block = 0;
    std::vector<uint64_t> argumentBytes;
  };

  /// Kernels to run in order, and the arguments that they all take.
  struct Call {
    llvm::SmallVector<uint32_t, 2> kernels;
    llvm::SmallVector<mlir::Value> arguments;
  };

  KernelLibrary(mlir::ModuleOp program, const Target &target);

  /// Empty if the command goes to a library.
  std::optional<Call> callFor(mlir::Operation *command);

  llvm::ArrayRef<Kernel> getKernels() const { return kernels; }

  /// In a form that the target has. Failure comes with a diagnostic.
  mlir::FailureOr<std::string> compile(KernelForm form) &&;

private:
  void emit(mlir::Operation *command);
  void emitForGpu(mlir::Operation *command, const std::string &name);
  void record(mlir::FunctionOpInterface function, int64_t grid, int64_t block);

  const Target &target;
  mlir::SymbolTable symbols;
  mlir::OwningOpRef<mlir::ModuleOp> code;
  mlir::gpu::GPUModuleOp gpuCode;
  std::vector<Kernel> kernels;
  /// By a command's settings and its operands' types.
  llvm::DenseMap<std::pair<mlir::Attribute, mlir::Type>, llvm::SmallVector<uint32_t, 2>> emitted;
};

} // namespace lfc::codegen
