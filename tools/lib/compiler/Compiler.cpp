#include "tools/lib/compiler/Compiler.h"

#include "codegen/artifact/ArtifactWriter.h"
#include "codegen/artifact/KernelLibrary.h"
#include "runtime/support/Error.h"
#include "tools/lib/compiler/Excerpt.h"
#include "tools/lib/compiler/GraphFile.h"
#include "tools/lib/compiler/PlanSearch.h"

using namespace mlir;

namespace lfc {
namespace {

/// The parts of one compilation, and what is made of its result.
struct Compilation {
  Compilation(CompileOptions given, const Instrumentation &instrumentation, bool isSketch = false)
      : options(std::move(given)), runner(options, instrumentation, isSketch) {}

  /// With no search, at the best micro-batch size.
  ModuleOp lowerAtOnce(StringRef stage) {
    options.microBatchSize = frontEnd.sizesToTry().front();
    planner.lower(stage);
    return *planner.program;
  }

  std::string printIr(StringRef stage) {
    if (planner.hasChoices()) {
      runner.printsIr = false;
      planner.plan();
      runner.printsIr = runner.verifiesEachPass = true;
      planner.lower(stage);
    } else {
      lowerAtOnce(stage);
    }
    std::string text;
    llvm::raw_string_ostream stream(text);
    planner.program->print(stream, OpPrintingFlags().enableDebugInfo());
    return text;
  }

  std::string printKernels(codegen::KernelForm form) {
    planner.plan();
    codegen::KernelLibrary kernels(*planner.program, options.target);
    for (auto task : planner.program->getOps<func::FuncOp>())
      llvm::for_each(exec::commandsOf(task), [&](Operation *each) { kernels.add(each); });
    return compiled(std::move(kernels).compile(form));
  }

  std::string writeArtifact(codegen::Code code) {
    TimingScope timed = runner.time("Compiling the kernels");
    ModuleOp program = *planner.program;
    if (options.graph)
      forgetLines(program);
    if (planner.fullest().offloadedBytes > 0)
      exec::noteFallback(program, "offload saves nothing on a CPU, whose memory is the host's");
    return compiled(codegen::writeArtifact(
        program, options.target, describeArtifact(options, planner.pipeline, frontEnd.traits()),
        code));
  }

  std::string compiled(FailureOr<std::string> code) const {
    runner.check(code, "compiling the kernels for " + options.target.name + " failed");
    return std::move(*code);
  }

  CompileOptions options; ///< whose `microBatchSize` the parts may change
  PassRunner runner;
  FrontEnd frontEnd{options, runner};
  PlanSearch planner{options, runner, frontEnd};
};

} // namespace

std::string compileArtifact(const CompileOptions &options, const Instrumentation &instrumentation) {
  Compilation compilation(options, instrumentation);
  compilation.planner.plan();
  return compilation.writeArtifact(codegen::Code::Compiled);
}

Sketch sketchArtifact(const CompileOptions &options, const std::set<int64_t> &onlyLayers) {
  Compilation compilation(options, {}, /*isSketch=*/true);
  PlanSearch &planner = compilation.planner;
  planner.onlyLayers = onlyLayers;
  compilation.options.isExcerpt = !onlyLayers.empty();
  planner.search();
  Sketch sketch{compilation.writeArtifact(codegen::Code::LeftOut), planner.fullest().total(),
                planner.effort};
  if (!onlyLayers.empty())
    for (const exec::Program &program : exec::programsOf(*planner.program))
      sketch.stages.push_back(stageBytesOf(program, options.target));
  return sketch;
}

ModelSurvey surveyModel(CompileOptions options) {
  if (options.graph)
    throw InputError("graph is {}, whose shapes are fixed, so no layout can be chosen for it. Run "
                     "`lfc plan` with graph=none, set its `parallel` keys, and print the graph "
                     "with those",
                     options.graph->path);
  options.parallel = {};
  options.microBatchSize = options.globalBatchSize = 1;
  options.choosesMicroBatch = false;
  Compilation compilation(options, {}, /*isSketch=*/true);
  return surveyModel(compilation.lowerAtOnce(adaptedStage));
}

std::string emitStage(const CompileOptions &options, const std::string &stage,
                      const Instrumentation &instrumentation) {
  using codegen::KernelForm;
  Compilation compilation(options, instrumentation);
  if (!llvm::is_contained(kernelStages, stage))
    return compilation.printIr(stage);
  KernelForm form = stage == "llvm"  ? KernelForm::Llvm
                    : stage == "ptx" ? KernelForm::Ptx
                                     : KernelForm::Source;
  if (!codegen::hasForm(options.target, form))
    throw InputError("--emit is {}, but target is {}; set one such as cuda:sm_90", stage,
                     options.target.name);
  return compilation.printKernels(form);
}

} // namespace lfc
