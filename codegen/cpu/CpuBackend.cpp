#include "codegen/cpu/CpuBackend.h"

#include "mlir/Conversion/Passes.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "llvm-c/Core.h"
#include "llvm-c/TargetMachine.h"
#include "llvm-c/Transforms/PassBuilder.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/TargetSelect.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

LogicalResult lowerToLlvmDialect(ModuleOp module) {
  // Polynomials vectorise, where libm is a call for each lane. Sine and cosine stay with libm:
  // they only fill RoPE's tables, whose large angles need its exact range reduction.
  RewritePatternSet patterns(module.getContext());
  populateMathPolynomialApproximationPatterns(patterns, [](StringRef name) {
    return llvm::is_contained<StringRef>({"math.erf", "math.exp", "math.log", "math.tanh"}, name);
  });
  arith::populateExpandBFloat16Patterns(patterns);
  if (failed(applyPatternsGreedily(module, std::move(patterns))))
    return module.emitError() << "the expansion of mathematical functions did not settle";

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

/// Through LLVM's C interface, whose headers are a small part of the C++ one's.
llvm::Error writeObject(llvm::Module &code, const HostDescription &host, const char *path) {
  llvm::InitializeAllTargetInfos();
  llvm::InitializeAllTargets();
  llvm::InitializeAllTargetMCs();
  llvm::InitializeAllAsmPrinters();
  char *message = nullptr;
  auto messageError = [&] {
    std::unique_ptr<char, void (*)(char *)> owned(message, LLVMDisposeMessage);
    return llvm::createStringError(owned.get());
  };
  LLVMTargetRef target = nullptr;
  if (LLVMGetTargetFromTriple(host.triple.c_str(), &target, &message))
    return messageError();
  std::unique_ptr<LLVMOpaqueTargetMachine, void (*)(LLVMTargetMachineRef)> machine(
      LLVMCreateTargetMachine(target, host.triple.c_str(), host.cpu.c_str(), "",
                              LLVMCodeGenLevelDefault, LLVMRelocPIC, LLVMCodeModelDefault),
      LLVMDisposeTargetMachine);
  LLVMSetTarget(llvm::wrap(&code), host.triple.c_str());
  LLVMTargetDataRef layout = LLVMCreateTargetDataLayout(machine.get());
  LLVMSetModuleDataLayout(llvm::wrap(&code), layout);
  LLVMDisposeTargetData(layout);

  LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
  LLVMPassBuilderOptionsSetLoopUnrolling(options, false); // the loops are bound by memory
  LLVMErrorRef error = LLVMRunPasses(llvm::wrap(&code), "default<O2>", machine.get(), options);
  LLVMDisposePassBuilderOptions(options);
  if (error)
    return llvm::unwrap(error);
  if (LLVMTargetMachineEmitToFile(machine.get(), llvm::wrap(&code), path, LLVMObjectFile, &message))
    return messageError();
  return llvm::Error::success();
}

llvm::Expected<std::string> buildLibrary(llvm::Module &code, const HostDescription &host) {
  SmallString<128> object, library;
  std::error_code failure = llvm::sys::fs::createTemporaryFile("lfc", "o", object);
  llvm::FileRemover objectRemover(object, !failure);
  if (!failure)
    failure = llvm::sys::fs::createTemporaryFile("lfc", "so", library);
  if (failure)
    return llvm::createStringError("no temporary file (check TMPDIR): " + failure.message());
  llvm::FileRemover libraryRemover(library);
  if (llvm::Error error = writeObject(code, host, object.c_str()))
    return error;

  std::string message;
  if (llvm::sys::ExecuteAndWait(LFC_LINKER, {LFC_LINKER, "-shared", "-s", object, "-o", library},
                                std::nullopt, {}, 0, 0, &message) != 0)
    return llvm::createStringError(LFC_LINKER " failed. " + message);
  auto bytes = llvm::MemoryBuffer::getFile(library);
  if (!bytes)
    return llvm::createFileError(library, bytes.getError());
  return (*bytes)->getBuffer().str();
}

} // namespace

void registerCpuBackend(DialectRegistry &registry) {
  registry.insert<LLVM::LLVMDialect>();
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
}

FailureOr<std::string> compileHostLibrary(ModuleOp module, const HostDescription &host) {
  if (failed(lowerToLlvmDialect(module)))
    return failure();
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> code = translateModuleToLLVMIR(module, context);
  if (!code)
    return failure();
  for (llvm::Function *function : llvm::to_vector(llvm::make_pointer_range(*code)))
    if (!function->isDeclaration())
      addEntryPoint(*function);
  llvm::Expected<std::string> library = buildLibrary(*code, host);
  if (!library)
    return module.emitError() << "cannot build the CPU kernels: " << toString(library.takeError());
  return std::move(*library);
}

} // namespace lfc::codegen
