// For the files that add kernels to the harness.

#pragma once

#include "codegen/gpu/GpuKernel.h"
#include "test/gpu/Harness.h"
#include "test/ptx/Interpreter.h"

#include <optional>

namespace lfc::test {

struct Kernels::State {
  explicit State(const Machine &machine);

  codegen::KernelSite site(const std::string &name) {
    return {*module, module->getLoc(), name, *target.gpu};
  }
  mlir::MemRefType typeOf(const Tensor &tensor);

  /// Throws the diagnostics, if it failed.
  std::string checked(mlir::FailureOr<std::string> code) const;
  std::string compile(codegen::CodeDescription::Route route, codegen::KernelForm form);
  /// Runs the real PTX. Bank conflicts of ldmatrix or cp.async are failures too.
  void interpret(codegen::GpuKernel kernel, const std::vector<void *> &arguments, ptx::Order order);

  mlir::MLIRContext context{mlir::MLIRContext::Threading::DISABLED};
  std::string messages;
  mlir::ScopedDiagnosticHandler handler;
  mlir::OwningOpRef<mlir::gpu::GPUModuleOp> module;
  codegen::Target target;
  /// What `run` chooses from.
  std::vector<codegen::GpuKernel> kernels;
  std::optional<TemporaryFile> libraryFile;
  void *library = nullptr;
  std::optional<ptx::Module> interpreter;
};

} // namespace lfc::test
