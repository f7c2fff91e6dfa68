#pragma once

#include "codegen/targets/Target.h"

#include "llvm/Support/Error.h"

namespace llvm {
class Module;
}

namespace lfc::codegen {

/// By LLVM's names.
struct Processor {
  std::string triple, cpu, features;
  bool isGpu = false;
};

/// Optimises, compiles and links `code`, and returns the ELF file, or the optimised IR's text.
llvm::Expected<std::string> buildSharedObject(llvm::Module &code, const Processor &processor,
                                              KernelForm form);

/// Runs a compiler or a linker on a temporary file that holds `input`, and returns its `-o` file.
llvm::Expected<std::string> runTool(llvm::SmallVector<llvm::StringRef> command,
                                    llvm::StringRef inputName, llvm::StringRef input);

} // namespace lfc::codegen
