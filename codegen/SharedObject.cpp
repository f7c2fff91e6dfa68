#include "codegen/SharedObject.h"

#include "llvm-c/Core.h"
#include "llvm-c/TargetMachine.h"
#include "llvm-c/Transforms/PassBuilder.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/ScopedPrinter.h"
#include "llvm/Support/TargetSelect.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

/// Through LLVM's C interface, whose headers are a small part of the C++ one's. With no
/// `path`, it only optimises.
llvm::Error writeObject(llvm::Module &code, const Processor &processor, const char *path) {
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
  if (LLVMGetTargetFromTriple(processor.triple.c_str(), &target, &message))
    return messageError();
  std::unique_ptr<LLVMOpaqueTargetMachine, void (*)(LLVMTargetMachineRef)> machine(
      LLVMCreateTargetMachine(target, processor.triple.c_str(), processor.cpu.c_str(),
                              processor.features.c_str(), LLVMCodeGenLevelDefault, LLVMRelocPIC,
                              LLVMCodeModelDefault),
      LLVMDisposeTargetMachine);
  LLVMSetTarget(llvm::wrap(&code), processor.triple.c_str());
  LLVMTargetDataRef layout = LLVMCreateTargetDataLayout(machine.get());
  LLVMSetModuleDataLayout(llvm::wrap(&code), layout);
  LLVMDisposeTargetData(layout);

  LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
  // A CPU's loops are bound by memory. A GPU's arrays stay in registers only if theirs are
  // unrolled.
  LLVMPassBuilderOptionsSetLoopUnrolling(options, processor.isGpu);
  LLVMErrorRef error = LLVMRunPasses(llvm::wrap(&code), "default<O2>", machine.get(), options);
  LLVMDisposePassBuilderOptions(options);
  if (error)
    return llvm::unwrap(error);
  if (path &&
      LLVMTargetMachineEmitToFile(machine.get(), llvm::wrap(&code), path, LLVMObjectFile, &message))
    return messageError();
  return llvm::Error::success();
}

} // namespace

llvm::Expected<std::string> buildSharedObject(llvm::Module &code, const Processor &processor,
                                              bool stopsAtIr) {
  if (stopsAtIr) {
    if (llvm::Error error = writeObject(code, processor, nullptr))
      return error;
    return llvm::to_string(code);
  }
  SmallString<128> object, library;
  std::error_code failure = llvm::sys::fs::createTemporaryFile("lfc", "o", object);
  llvm::FileRemover objectRemover(object, !failure);
  if (!failure)
    failure = llvm::sys::fs::createTemporaryFile("lfc", "so", library);
  if (failure)
    return llvm::createStringError("no temporary file (check TMPDIR): " + failure.message());
  llvm::FileRemover libraryRemover(library);
  if (llvm::Error error = writeObject(code, processor, object.c_str()))
    return error;

  std::string message;
  // A GPU's loader has nothing to link against, and finds kernels by their symbols.
  StringRef option = processor.isGpu ? "--no-undefined" : "-s";
  if (llvm::sys::ExecuteAndWait(LFC_LINKER, {LFC_LINKER, "-shared", option, object, "-o", library},
                                std::nullopt, {}, 0, 0, &message) != 0)
    return llvm::createStringError(LFC_LINKER " failed. " + message);
  auto bytes = llvm::MemoryBuffer::getFile(library);
  if (!bytes)
    return llvm::createFileError(library, bytes.getError());
  return (*bytes)->getBuffer().str();
}

} // namespace lfc::codegen
