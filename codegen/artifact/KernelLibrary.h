#pragma once

#include "codegen/tiles/Replacement.h"
#include "dialects/exec/Exec.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

#include <map>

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
    /// Only for a kernel of a replacement, until the library is compiled.
    mlir::gpu::GPUFuncOp replacing;
    /// Which of `compileApart`'s has it.
    uint32_t module = 0;
  };

  /// Kernels to run in order, and the arguments that they all take.
  struct Call {
    llvm::SmallVector<uint32_t, 2> kernels;
    llvm::SmallVector<mlir::Value> arguments;
  };

  /// One kernel of a replacement. Its arguments are places in `distinctOperandsOf(command)`.
  struct Step {
    uint32_t kernel = 0;
    llvm::SmallVector<size_t> arguments;
    bool takesExtent = false;
  };
  using Steps = llvm::SmallVector<Step, 2>;

  /// What all commands share that differ only in where their operands lie.
  struct ReplacementKind {
    uint32_t number = 0;
    const Replacer *replacer = nullptr;
    /// One for each tile choice.
    std::vector<Steps> choices;
  };

  KernelLibrary(mlir::ModuleOp program, const Target &target);

  /// Empty if the command goes to a library.
  std::optional<Call> callFor(mlir::Operation *command);

  /// These two are for a command that has a replacement.
  ReplacementRequest requestFor(mlir::Operation *command) const;
  const ReplacementKind &replacementFor(mlir::Operation *command);

  /// Emits all that may run for a command.
  void add(mlir::Operation *command);

  llvm::ArrayRef<Kernel> getKernels() const { return kernels; }

  /// In a form that the target has. Failure comes with a diagnostic.
  mlir::FailureOr<std::string> compile(KernelForm form) &&;
  /// The same as loadable modules, of which all but the first have the replacements' kernels.
  mlir::FailureOr<std::vector<std::string>> compileApart() &&;

private:
  mlir::FailureOr<std::vector<std::string>> compile(llvm::ArrayRef<mlir::gpu::GPUModuleOp> modules,
                                                    KernelForm form) const;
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
  std::map<std::vector<uintptr_t>, ReplacementKind> replacements;
};

/// Those of a command and of the commands that it wraps, in the order of their first use.
llvm::SmallVector<mlir::Value> distinctOperandsOf(mlir::Operation *command);

} // namespace lfc::codegen
