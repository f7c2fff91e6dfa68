#include "codegen/cpu/CpuBackend.h"

#include "codegen/ExpandMath.h"
#include "codegen/SharedObject.h"

#include "mlir/Conversion/Passes.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/Module.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

LogicalResult lowerToLlvmDialect(ModuleOp module) {
  RewritePatternSet patterns(module.getContext());
  arith::populateExpandBFloat16Patterns(patterns);
  if (failed(expandMath(module, std::move(patterns))))
    return failure();

  PassManager passes(module.getContext());
  passes.addPass(createSCFToControlFlowPass());
  passes.addPass(createConvertVectorToLLVMPass());
  passes.addPass(createConvertMathToLLVMPass());
  passes.addPass(createFinalizeMemRefToLLVMConversionPass());
  passes.addPass(createConvertFuncToLLVMPass({.useBarePtrCallConv = true}));
  passes.addPass(createArithToLLVMConversionPass());
  passes.addPass(createConvertControlFlowToLLVMPass());
  passes.addPass(createUBToLLVMConversionPass());
  passes.addPass(createReconcileUnrealizedCastsPass());
  return passes.run(module);
}

/// Gives a kernel's name to a function that takes its pointers from an array.
void addEntryPoint(llvm::Function &kernel) {
  llvm::IRBuilder<> b(kernel.getContext());
  auto *type =
      llvm::FunctionType::get(b.getVoidTy(), {b.getPtrTy(), b.getInt64Ty(), b.getInt64Ty()}, false);
  auto *entry =
      llvm::Function::Create(type, llvm::Function::ExternalLinkage, "", kernel.getParent());
  entry->takeName(&kernel);
  kernel.setLinkage(llvm::Function::InternalLinkage);
  b.SetInsertPoint(llvm::BasicBlock::Create(kernel.getContext(), "", entry));
  SmallVector<llvm::Value *> arguments;
  for (unsigned i = 0; i + 2 < kernel.arg_size(); ++i)
    arguments.push_back(
        b.CreateLoad(b.getPtrTy(), b.CreateConstGEP1_32(b.getPtrTy(), entry->getArg(0), i)));
  arguments.append({entry->getArg(1), entry->getArg(2)});
  b.CreateCall(&kernel, arguments);
  b.CreateRetVoid();
}

} // namespace

void registerCpuBackend(DialectRegistry &registry) {
  registry.insert<LLVM::LLVMDialect>();
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
}

FailureOr<std::string> compileHostLibrary(ModuleOp module, const HostDescription &host,
                                          KernelForm form) {
  if (failed(lowerToLlvmDialect(module)))
    return failure();
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> code = translateModuleToLLVMIR(module, context);
  if (!code)
    return failure();
  for (llvm::Function *function : llvm::to_vector(llvm::make_pointer_range(*code)))
    if (!function->isDeclaration())
      addEntryPoint(*function);
  llvm::Expected<std::string> library = buildSharedObject(*code, {host.triple, host.cpu}, form);
  if (!library)
    return module.emitError() << "cannot build the CPU kernels: " << toString(library.takeError());
  return std::move(*library);
}

} // namespace lfc::codegen
