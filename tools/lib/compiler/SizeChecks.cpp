#include "tools/lib/compiler/SizeChecks.h"

#include "passes/partition/Fit.h"
#include "runtime/support/Error.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace lfc {

int64_t microBatchesOf(const CompileOptions &options) {
  return options.globalBatchSize / options.microBatchSize / options.parallel.dp;
}

void checkBatch(const CompileOptions &options) {
  constexpr int64_t mostTokens = 1 << 26, mostMicroBatches = 1 << 18;
  if (options.microBatchSize > mostTokens / options.seqLength)
    throw InputError("micro_batch_size x seq_length is {} x {}, but may be at most {} tokens; "
                     "lower either",
                     options.microBatchSize, options.seqLength, mostTokens);
  // Dropout numbers a step's tokens in an i32.
  if (int64_t most = INT32_MAX / options.seqLength / options.objective.samplesPerRow();
      options.objective.task != models::Task::Pretrain && options.globalBatchSize > most)
    throw InputError(
        "global_batch_size is {}, but with this task and seq_length may be at most {}; "
        "lower either",
        options.globalBatchSize, most);
  if (int64_t count = microBatchesOf(options); count > mostMicroBatches)
    throw InputError("global_batch_size is {} micro-batches, but may be at most {}; lower it, or "
                     "raise micro_batch_size",
                     count, mostMicroBatches);
}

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
  std::string clash = passes::findClash(options.parallel, sizes);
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

} // namespace lfc
