#include "tools/lib/compiler/FrontEnd.h"

#include "passes/partition/Fit.h"
#include "runtime/support/Error.h"
#include "tools/lib/compiler/GraphFile.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace lfc {
namespace {

/// With the limits on a config's sizes, this keeps a tensor's bytes far inside 64 bits.
void checkBatch(const CompileOptions &options) {
  constexpr int64_t mostTokens = 1 << 26, mostMicroBatches = 1 << 18;
  if (options.microBatchSize > mostTokens / options.seqLength)
    throw InputError("micro_batch_size x seq_length is {} x {}, but may be at most {} tokens; "
                     "lower either",
                     options.microBatchSize, options.seqLength, mostTokens);
  // Dropout numbers a step's tokens in an i32.
  if (int64_t most = INT32_MAX / options.seqLength / options.objective.sideCount();
      options.objective.task != models::Task::Pretrain && options.globalBatchSize > most)
    throw InputError(
        "global_batch_size is {}, but with this task and seq_length may be at most {}; "
        "lower either",
        options.globalBatchSize, most);
  if (int64_t count = options.microBatches(); count > mostMicroBatches)
    throw InputError("global_batch_size is {} micro-batches, but may be at most {}; lower it, or "
                     "raise micro_batch_size",
                     count, mostMicroBatches);
}

/// And this keeps their sum there.
void checkAddressable(ModuleOp model, const CompileOptions &options) {
  double elements = 0;
  model.walk([&](Operation *op) {
    for (Value result : op->getResults())
      elements += llvm::product_of(graph::shapeOf(result), 1.0);
  });
  if (elements > 0x1p54)
    throw InputError("{}: with these sizes the model's tensors have {:.2g} elements, which no "
                     "memory could hold; check the config, micro_batch_size and seq_length",
                     options.graph ? options.graph->path : options.configPath, elements);
}

void checkCollectives(const CompileOptions &options) {
  const codegen::Target &target = options.target;
  if (!target.host && options.parallel.ranks() > 1 &&
      !target.gpu->settings.contains("collectives.files"))
    throw InputError("`parallel` comes to {} ranks, but the description of {} has no "
                     "`collectives`; add that, or use one rank",
                     options.parallel.ranks(), target.name);
}

void checkLayout(ModuleOp model, const CompileOptions &options) {
  passes::ModelSizes sizes(model);
  sizes.decodes |= options.objective.samples() && !options.isExcerpt; // which a probe does not show
  std::string clash = passes::findConflict(options.parallel, sizes);
  if (clash.empty())
    return;
  if (options.objective.task == models::Task::Generate) // which has no other degree to offer
    throw InputError("{}; change parallel.tp", clash);
  throw InputError(
      "{}. The nearest layouts that would do:\n  {}", clash,
      llvm::join(passes::nearestLayouts(options.parallel, sizes,
                                        options.globalBatchSize / options.microBatchSize),
                 "\n  "));
}

} // namespace

void checkModel(ModuleOp model, CompileOptions &options) {
  if (options.graph) {
    fitToGraph(options, model);
    checkBatch(options);
  }
  checkAddressable(model, options);
  checkLayout(model, options);
}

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
  checkModel(*model, options);
  lastTraits = ModelTraits(*model);
  return model;
}

OwningOpRef<ModuleOp> FrontEnd::build(const models::BatchShape &shape) {
  TimingScope timed = runner.time("Building the model");
  OwningOpRef<ModuleOp> model = ModuleOp::create(UnknownLoc::get(&runner.context));
  llvm::Expected<graph::ModelFacts> facts = models::buildModel(
      *model, options.config, shape, {options.changedKeys, options.addedKeys}, options.balancing,
      options.objective, options.traces, options.teacherConfig);
  if (!facts)
    throw InputError("{}: {}", options.configPath, toString(facts.takeError()));
  facts->builtFor = settingsInGraph(options);
  graph::setModelFacts(*model, *facts);
  return model;
}

} // namespace lfc
