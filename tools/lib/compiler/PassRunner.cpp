#include "tools/lib/compiler/PassRunner.h"

#include "codegen/artifact/AssignLibraries.h"
#include "codegen/artifact/KernelLibrary.h"
#include "passes/BlockUtils.h"
#include "runtime/support/Error.h"
#include "tools/lib/compiler/GraphFile.h"

#include "mlir/IR/AsmState.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Tools/Plugins/DialectPlugin.h"
#include "mlir/Tools/Plugins/PassPlugin.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/CommandLine.h"

using namespace mlir;

namespace lfc {
namespace {

DialectRegistry &dialectsOfPlugins() {
  static DialectRegistry registry;
  return registry;
}

template <typename Plugin>
Plugin loadPlugin(const std::string &file) {
  llvm::Expected<Plugin> plugin = Plugin::load(file);
  if (!plugin)
    throw InputError("{}", toString(plugin.takeError()));
  return std::move(*plugin);
}

} // namespace

void configureMlir(const std::vector<std::string> &flags,
                   const std::vector<std::string> &passPlugins,
                   const std::vector<std::string> &dialectPlugins) {
  registerTransformsPasses();
  passes::registerLfcPasses();
  registerPass([] {
    return codegen::createAssignLibraries(
        [](const std::string &) { return llvm::createStringError("it runs only as a stage"); });
  });
  for (const std::string &file : passPlugins)
    loadPlugin<PassPlugin>(file).registerPassRegistryCallbacks();
  for (const std::string &file : dialectPlugins)
    loadPlugin<DialectPlugin>(file).registerDialectRegistryCallbacks(dialectsOfPlugins());
  // --mlir-print-ir-after knows the passes that are registered by now.
  registerAsmPrinterCLOptions();
  registerMLIRContextCLOptions();
  registerPassManagerCLOptions();
  registerDefaultTimingManagerCLOptions();
  std::vector<const char *> arguments = {"lfc-opt"}; // whose --help lists the flags
  for (const std::string &flag : flags)
    arguments.push_back(flag.c_str());
  std::string fault;
  llvm::raw_string_ostream stream(fault);
  if (!llvm::cl::ParseCommandLineOptions(static_cast<int>(arguments.size()), arguments.data(), "",
                                         &stream))
    throw InputError("MLIR refuses its flags, which take values as --FLAG=VALUE. {}",
                     StringRef(fault).trim().str());
}

PassRunner::PassRunner(const CompileOptions &options, Instrumentation given, bool isSketch)
    : context(dialectsOfPlugins(),
              isSketch ? MLIRContext::Threading::DISABLED : MLIRContext::Threading::ENABLED),
      verifiesEachPass(!isSketch), printsIr(!isSketch), options(options),
      instrumentation(std::move(given)) {
  DialectRegistry registry;
  codegen::registerBackends(registry);
  context.appendDialectRegistry(registry);
  context.loadDialect<graph::GraphDialect>();
  context.printOpOnDiagnostic(false);
  context.getDiagEngine().registerHandler([this](Diagnostic &diagnostic) {
    std::string text = placeOf(diagnostic.getLocation()) + ": " + diagnostic.str();
    if (diagnostic.getSeverity() != DiagnosticSeverity::Error)
      llvm::errs() << "note: " << text << "\n";
    else if (passes::isRefusal(diagnostic))
      refusal = diagnostic.str();
    else if (firstError.empty())
      firstError = text;
  });
  if (!isSketch)
    applyDefaultTimingManagerCLOptions(timing);
  total = timing.getRootScope();
}

void PassRunner::run(ModuleOp module, const passes::PipelineOptions &pipeline, StringRef after,
                     StringRef last) {
  PassManager manager(&context, ModuleOp::getOperationName(), PassManager::Nesting::Implicit);
  addStages(manager, options, pipeline, after, last, instrumentation.added);
  if (manager.empty())
    return;
  manager.enableVerifier(verifiesEachPass || addsPasses());
  manager.enableTiming(total);
  if (printsIr && instrumentation.hasMlirFlags && failed(applyPassManagerCLOptions(manager)))
    throw InputError("{}", firstError);
  check(manager.run(module));
}

void PassRunner::check(LogicalResult result, StringRef what) const {
  if (succeeded(result))
    return;
  if (!refusal.empty())
    throw InputError("{}", refusal);
  if (options.graph && !firstError.starts_with(options.graph->path)) // a kernel has only a name
    throw InputError("{}: {}", options.graph->path, firstError);
  if (options.graph || addsPasses())
    throw InputError("{}", firstError);
  throw RunError("{}: {}", what.str(), firstError);
}

} // namespace lfc
