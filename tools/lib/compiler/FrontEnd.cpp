#include "tools/lib/compiler/FrontEnd.h"

#include "runtime/support/Error.h"
#include "tools/lib/compiler/GraphFile.h"
#include "tools/lib/compiler/SizeChecks.h"

using namespace mlir;

namespace lfc {

FrontEnd::FrontEnd(CompileOptions &options, PassRunner &runner) : options(options), runner(runner) {
  checkBatch(options);
  checkCollectives(options);
}

std::vector<int64_t> FrontEnd::sizesToTry() {
  int64_t given = options.microBatchSize;
  models::Task task = options.objective.task;
  if (options.graph || task == models::Task::Generate ||
      (!options.choosesMicroBatch && task == models::Task::Pretrain))
    return {given};
  // The layout depends on what the model is like, which a build for one sequence shows.
  options.microBatchSize = 1;
  OwningOpRef<ModuleOp> probe = build(paddedShapeOf(options));
  lastTraits = ModelTraits(*probe);
  if (options.choosesMicroBatch) // while advice can go by the recipe's own numbers
    checkLayout(*probe, options);
  return options.choosesMicroBatch || lastTraits.takesImages ? microBatchSizes(options, lastTraits)
                                                             : std::vector{given};
}

OwningOpRef<ModuleOp> FrontEnd::makeModel() {
  OwningOpRef<ModuleOp> model = options.graph ? parseGraph(*options.graph, &runner.context)
                                              : build(batchShapeOf(options, lastTraits));
  runner.check(success(static_cast<bool>(model)));
  runner.run(*model, pipelineOptionsFor(options), "", verifiedStage);
  if (options.graph) {
    fitToGraph(options, *model);
    checkBatch(options);
  }
  checkAddressable(*model, options);
  checkLayout(*model, options);
  lastTraits = ModelTraits(*model);
  return model;
}

OwningOpRef<ModuleOp> FrontEnd::build(const models::BatchShape &shape) {
  TimingScope timed = runner.time("Building the model");
  OwningOpRef<ModuleOp> model = ModuleOp::create(UnknownLoc::get(&runner.context));
  llvm::Expected<graph::ModelFacts> facts =
      models::buildModel(*model, options.config, shape, {options.changedKeys, options.addedKeys},
                         options.balancing, options.objective);
  if (!facts)
    throw InputError("{}: {}", options.configPath, toString(facts.takeError()));
  facts->builtFor = settingsInGraph(options);
  graph::setModelFacts(*model, *facts);
  return model;
}

} // namespace lfc
