// Builds the host library of an emulated target: Shim.h, the printed kernels, an entry point each.

#include "codegen/SharedObject.h"
#include "codegen/gpu/GpuBackends.h"
#include "codegen/gpu/GpuKernel.h"
#include "codegen/gpu/ScalarExpression.h"
#include "codegen/gpu/simt/Simt.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Program.h"

#include <cstdlib>

using namespace mlir;
using llvm::formatv;

namespace lfc::codegen {
namespace {

constexpr StringRef shim =
#include "codegen/gpu/Shim.inc"
    ;

/// A label gives the entry point the kernel's name as its symbol.
constexpr const char *entryPoint = R"(
[[gnu::visibility("default")]] void launch_{0}(void *const *, I64, I64) asm("{0}");
void launch_{0}(void *const *arguments, I64 begin, I64 end) {{
  auto body = [](void *const *pointers) {{ kernels::{0}({1}); };
  emulation::launch({{"{0}", body, {2}, {3}, {4}, {5}}, arguments, begin, end);
}
)";

void printEntryPoint(llvm::raw_ostream &out, gpu::GPUFuncOp kernel) {
  SmallVector<std::string> arguments;
  for (auto [index, type] : llvm::enumerate(kernel.getArgumentTypes()))
    arguments.push_back(formatv("static_cast<{0} *>(pointers[{1}])",
                                *spellScalarType(getElementTypeOrSelf(type)), index));
  bool cooperates = holdsAny<gpu::BarrierOp, gpu::ShuffleOp, simt::MmaOp>(kernel);
  out << formatv(entryPoint, kernel.getName(), llvm::join(arguments, ", "),
                 kernel.getKnownGridSize()->front(), kernel.getKnownBlockSize()->front(),
                 sharedBytesOf(kernel), cooperates);
}

} // namespace

FailureOr<std::string> compileEmulated(gpu::GPUModuleOp module, const Target &target) {
  FailureOr<std::string> kernels = printGpuSource(module, target);
  if (failed(kernels))
    return failure();
  std::string source;
  llvm::raw_string_ostream out(source);
  out << "#define LFC_WARP_WIDTH " << target.gpu->warpWidth << "\n#define LFC_MAX_THREADS "
      << target.gpu->maxBlockThreads << "\n#define LFC_SHARED_BYTES "
      << target.gpu->mostSharedBytes() << "\n\n"
      << shim << *kernels << "\nnamespace lfc {\n";
  for (auto kernel : module.getOps<gpu::GPUFuncOp>())
    printEntryPoint(out, kernel);
  out << "\n} // namespace lfc\n";

  const char *chosen = std::getenv("LFC_CXX");
  StringRef name = chosen && *chosen ? chosen : LFC_HOST_COMPILER;
  auto compiler = llvm::sys::findProgramByName(name);
  if (!compiler || !llvm::sys::fs::can_execute(*compiler))
    return emitError(module.getLoc()) << "an emulated target needs a C++ compiler, and there is no "
                                      << name << "; set LFC_CXX to a clang++ or g++";
  std::string cpu =
      (target.host->architecture == "x86_64" ? "-march=" : "-mcpu=") + target.host->cpu;
  SmallVector<StringRef> command = {*compiler, cpu};
  // -O1 compiles much faster than -O2, and the kernels run nearly as fast.
  llvm::SplitString("-std=c++17 -O1 -w -shared -fPIC -fvisibility=hidden -fno-exceptions "
                    "-fno-strict-aliasing -fno-math-errno -ffp-contract=off -fcf-protection=none "
                    "-s -nodefaultlibs -lm -lc -lgcc -Wl,-z,defs",
                    command);
  llvm::Expected<std::string> library = runTool(command, "kernels.cpp", source);
  if (!library)
    return emitError(module.getLoc())
           << *compiler << " did not compile the emulated kernels (LFC_CXX "
           << "names another compiler): " << toString(library.takeError());
  return std::move(*library);
}

} // namespace lfc::codegen
