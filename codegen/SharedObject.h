#pragma once

#include "llvm/Support/Error.h"

#include <string>

namespace llvm {
class Module;
}

namespace lfc::codegen {

/// By LLVM's names.
struct Processor {
  std::string triple, cpu, features;
  bool isGpu = false;
};

/// Optimises, compiles and links `code`, and returns the bytes of the ELF file. With `stopsAtIr` it
/// returns the optimised IR's text.
llvm::Expected<std::string> buildSharedObject(llvm::Module &code, const Processor &processor,
                                              bool stopsAtIr);

} // namespace lfc::codegen
