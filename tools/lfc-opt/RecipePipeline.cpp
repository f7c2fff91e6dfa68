#include "tools/lfc-opt/RecipePipeline.h"

#include "tools/lfc/Compilation.h"
#include "tools/lib/compiler/GraphFile.h"
#include "tools/lib/compiler/SizeChecks.h"
#include "tools/lib/compiler/Stages.h"

#include "mlir/Pass/PassManager.h"
#include "llvm/Support/StringSaver.h"

using namespace mlir;

namespace lfc {
namespace {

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
    options = driver::chooseOptions(recipe, driver::RunsOn::AnyMachine);
    return success();
  } catch (const std::exception &error) {
    return refuse(error.what());
  }

  void runOnOperation() override try {
    CompileOptions fitted = options;
    passes::PipelineOptions pipeline = pipelineOptionsFor(options);
    pipeline.verifiesModel = true;
    auto run = [&](StringRef after, StringRef last) {
      OpPassManager manager(ModuleOp::getOperationName(), OpPassManager::Nesting::Implicit);
      addStages(manager, fitted, pipeline, after, last);
      return runPipeline(manager, getOperation());
    };
    if (failed(run("", verifiedStage)))
      return signalPassFailure();
    fitToGraph(fitted, getOperation());
    checkLayout(getOperation(), fitted);
    if (failed(run(verifiedStage, finalStage)))
      signalPassFailure();
  } catch (const std::exception &error) {
    emitError(UnknownLoc::get(&getContext()), error.what());
    signalPassFailure();
  }

  CompileOptions options;
};

} // namespace

std::unique_ptr<Pass> createRecipePipeline() { return std::make_unique<RecipePipeline>(); }

} // namespace lfc
