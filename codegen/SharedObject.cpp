#include "codegen/SharedObject.h"

#include "llvm-c/Core.h"
#include "llvm-c/TargetMachine.h"
#include "llvm-c/Transforms/PassBuilder.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/ScopedPrinter.h"
#include "llvm/Support/TargetSelect.h"

#include <mutex>

using namespace mlir;

namespace lfc::codegen {

llvm::Expected<std::string> runTool(SmallVector<StringRef> command, StringRef inputName,
                                    StringRef input) {
  SmallString<128> folder;
  if (std::error_code error = llvm::sys::fs::createUniqueDirectory("lfc", folder))
    return llvm::createStringError("cannot make a temporary folder: " + error.message() +
                                   "; set TMPDIR to a writable one");
  llvm::scope_exit cleanUp([&] { std::ignore = llvm::sys::fs::remove_directories(folder); });
  std::string inputPath = (folder + "/" + inputName).str();
  std::string outputPath = (folder + "/output").str(), log = (folder + "/log").str();
  if (llvm::Error error = llvm::writeToOutput(inputPath, [&](llvm::raw_ostream &out) {
        out << input;
        return llvm::Error::success();
      }))
    return error;

  command.insert(command.begin() + 1, {inputPath, "-o", outputPath});
  std::string reason;
  if (llvm::sys::ExecuteAndWait(command[0], command, /*Env=*/std::nullopt, {"", log, log},
                                /*SecondsToWait=*/0, /*MemoryLimit=*/0, &reason) != 0) {
    auto printed = llvm::MemoryBuffer::getFile(log);
    return llvm::createStringError(command[0] + " failed. " + reason + "\n" +
                                   (printed ? (*printed)->getBuffer().take_front(4000) : ""));
  }
  auto output = llvm::MemoryBuffer::getFile(outputPath);
  if (!output)
    return llvm::createFileError(outputPath, output.getError());
  return (*output)->getBuffer().str();
}

// Through LLVM's C interface, whose headers are a small part of the C++ one's.
llvm::Expected<std::string> buildSharedObject(llvm::Module &code, const Processor &processor,
                                              KernelForm form) {
  static std::once_flag initialized;
  std::call_once(initialized, [] {
    llvm::InitializeAllTargetInfos();
    llvm::InitializeAllTargets();
    llvm::InitializeAllTargetMCs();
    llvm::InitializeAllAsmPrinters();
  });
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
  if (form == KernelForm::Llvm)
    return llvm::to_string(code);

  LLVMMemoryBufferRef bytes = nullptr;
  if (LLVMTargetMachineEmitToMemoryBuffer(machine.get(), llvm::wrap(&code), LLVMObjectFile,
                                          &message, &bytes))
    return messageError();
  std::unique_ptr<llvm::MemoryBuffer> object(llvm::unwrap(bytes));
  // A GPU's loader has nothing to link against, and finds kernels by their symbols.
  return runTool({LFC_LINKER, "-shared", processor.isGpu ? "--no-undefined" : "-s"}, "kernels.o",
                 object->getBuffer());
}

} // namespace lfc::codegen
