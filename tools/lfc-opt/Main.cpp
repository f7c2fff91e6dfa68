// lfc-opt: mlir-opt with lfc's dialects and passes, and the whole pipeline as one pass.

#include "codegen/artifact/AssignLibraries.h"
#include "tools/lib/compiler/ChooseOptions.h"
#include "tools/lib/compiler/FindTarget.h"
#include "tools/lib/compiler/FrontEnd.h"

#include "mlir/Pass/PassManager.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/StringSaver.h"

using namespace mlir;

namespace lfc {
namespace {

/// It searches for no plan, so `recompute: auto` recomputes nothing.
struct RecipePipeline : PassWrapper<RecipePipeline, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(RecipePipeline)

  StringRef getArgument() const override { return "lfc-pipeline"; }
  StringRef getDescription() const override {
    return "Runs every stage on a model; its options are lfc compile's [RECIPE] KEY=VALUE...";
  }
  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<exec::ExecDialect>();
  }

  LogicalResult initializeOptions(StringRef text,
                                  function_ref<LogicalResult(const Twine &)> refuse) override try {
    llvm::BumpPtrAllocator memory;
    llvm::StringSaver saver(memory);
    SmallVector<const char *> words;
    llvm::cl::TokenizeGNUCommandLine(text, saver, words);
    bool hasFile = !words.empty() && !StringRef(words[0]).contains('=');
    recipe::Settings settings("lfc-opt");
    if (hasFile)
      settings.addFile(words[0]);
    settings.addArguments({words.begin() + (hasFile ? 1 : 0), words.end()});
    settings.addArguments({"graph=none"}); // the input takes its place
    recipe::Recipe recipe = settings.read();
    if (recipe.choosesLayout || !recipe.namedTokens.empty())
      return refuse("lfc-pipeline needs numbers for `parallel` and `tokens.train`");
    options = chooseOptions(recipe, RunsOn::AnyMachine);
    options.graph = {.path = "the input"};
    return success();
  } catch (const std::exception &error) {
    return refuse(error.what());
  }

  void runOnOperation() override try {
    CompileOptions fitted = options;
    passes::PipelineOptions pipeline = pipelineOptionsFor(options);
    auto run = [&](StringRef after, StringRef last) {
      OpPassManager manager(ModuleOp::getOperationName(), OpPassManager::Nesting::Implicit);
      addStages(manager, fitted, pipeline, after, last);
      return runPipeline(manager, getOperation());
    };
    if (failed(run("", verifiedStage)))
      return signalPassFailure();
    checkModel(getOperation(), fitted);
    if (failed(run(verifiedStage, finalStage)))
      signalPassFailure();
  } catch (const std::exception &error) {
    emitError(UnknownLoc::get(&getContext()), error.what());
    signalPassFailure();
  }

  CompileOptions options;
};

llvm::Expected<codegen::Target> targetNamed(const std::string &name) try {
  return findTarget(name);
} catch (const std::exception &error) {
  return llvm::createStringError(error.what());
}

} // namespace
} // namespace lfc

int main(int argc, char **argv) {
  DialectRegistry registry;
  registry.insert<lfc::dist::DistDialect, lfc::exec::ExecDialect, lfc::graph::GraphDialect,
                  arith::ArithDialect, func::FuncDialect, math::MathDialect>();
  registerTransformsPasses();
  lfc::passes::registerLfcPasses();
  registerPass([] { return lfc::codegen::createAssignLibraries(lfc::targetNamed); });
  registerPass([] { return std::make_unique<lfc::RecipePipeline>(); });
  return asMainReturnCode(
      MlirOptMain(argc, argv, "Runs lfc's passes on the output of lfc compile --emit\n", registry));
}
