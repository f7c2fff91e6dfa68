// Builds the host library of an emulated target: Shim.h, the printed kernels, an entry point each.

#include "codegen/gpu/GpuBackends.h"
#include "codegen/gpu/GpuKernel.h"
#include "codegen/gpu/ScalarExpression.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"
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
  bool cooperates = false;
  kernel.walk([&](Operation *op) { cooperates |= isa<gpu::BarrierOp, gpu::ShuffleOp>(op); });
  out << formatv(entryPoint, kernel.getName(), llvm::join(arguments, ", "),
                 kernel.getKnownGridSize()->front(), kernel.getKnownBlockSize()->front(),
                 sharedBytesOf(kernel), cooperates);
}

FailureOr<std::string> printLibrary(gpu::GPUModuleOp module, const Target &target) {
  FailureOr<std::string> kernels = printGpuSource(module, target);
  if (failed(kernels))
    return failure();
  std::string source;
  llvm::raw_string_ostream out(source);
  out << "#define LFC_WARP_WIDTH " << target.gpu->warpWidth << "\n#define LFC_MAX_THREADS "
      << target.gpu->maxBlockThreads << "\n#define LFC_SHARED_BYTES " << target.gpu->sharedBytes
      << "\n\n"
      << shim << *kernels << "\nnamespace lfc {\n";
  for (auto kernel : module.getOps<gpu::GPUFuncOp>())
    printEntryPoint(out, kernel);
  out << "\n} // namespace lfc\n";
  return source;
}

FailureOr<std::string> readFile(Location location, const std::string &path) {
  auto file = llvm::MemoryBuffer::getFile(path);
  if (!file)
    return emitError(location) << "cannot read " << path << ": " << file.getError().message();
  return (*file)->getBuffer().str();
}

LogicalResult writeFile(Location location, const std::string &path, StringRef text) {
  llvm::Error error = llvm::writeToOutput(path, [&](llvm::raw_ostream &out) {
    out << text;
    return llvm::Error::success();
  });
  if (error)
    return emitError(location) << "cannot write " << llvm::toString(std::move(error));
  return success();
}

FailureOr<std::string> findHostCompiler(Location location) {
  const char *chosen = std::getenv("LFC_CXX");
  StringRef name = chosen && *chosen ? chosen : LFC_HOST_COMPILER;
  auto path = llvm::sys::findProgramByName(name);
  if (!path || !llvm::sys::fs::can_execute(*path))
    return emitError(location) << "an emulated target needs a C++ compiler, and there is no "
                               << name << "; set LFC_CXX to a clang++ or g++";
  return *path;
}

FailureOr<std::string> compileLibrary(Location location, StringRef source,
                                      const HostDescription &host) {
  FailureOr<std::string> compiler = findHostCompiler(location);
  if (failed(compiler))
    return failure();
  SmallString<128> folder;
  if (std::error_code error = llvm::sys::fs::createUniqueDirectory("lfc-emulated", folder))
    return emitError(location) << "cannot make a temporary folder: " << error.message()
                               << "; set TMPDIR to a writable one";
  llvm::scope_exit cleanUp([&] { std::ignore = llvm::sys::fs::remove_directories(folder); });
  std::string input = (folder + "/kernels.cpp").str();
  std::string output = (folder + "/kernels.so").str();
  std::string log = (folder + "/log").str();
  if (failed(writeFile(location, input, source)))
    return failure();

  std::string cpu = (host.architecture == "x86_64" ? "-march=" : "-mcpu=") + host.cpu;
  SmallVector<StringRef> command = {*compiler, input, "-o", output, cpu};
  // -O1 compiles much faster than -O2, and the kernels run nearly as fast.
  llvm::SplitString("-std=c++17 -O1 -w -shared -fPIC -fvisibility=hidden -fno-exceptions "
                    "-fno-strict-aliasing -fno-math-errno -ffp-contract=off -fcf-protection=none "
                    "-s -nodefaultlibs -lm -lc -lgcc -Wl,-z,defs",
                    command);
  std::string reason;
  if (llvm::sys::ExecuteAndWait(*compiler, command, /*Env=*/std::nullopt, {"", log, log},
                                /*SecondsToWait=*/0, /*MemoryLimit=*/0, &reason) != 0) {
    std::string messages = readFile(location, log).value_or("");
    return emitError(location) << *compiler << " did not compile the emulated kernels (LFC_CXX "
                               << "names another compiler): " << reason << '\n'
                               << StringRef(messages).take_front(4000);
  }
  return readFile(location, output);
}

} // namespace

FailureOr<std::string> compileEmulated(gpu::GPUModuleOp module, const Target &target) {
  FailureOr<std::string> source = printLibrary(module, target);
  if (failed(source))
    return failure();
  return compileLibrary(module.getLoc(), *source, *target.host);
}

} // namespace lfc::codegen
