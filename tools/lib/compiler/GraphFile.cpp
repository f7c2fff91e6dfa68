#include "tools/lib/compiler/GraphFile.h"

#include "runtime/artifact/Objectives.h"
#include "runtime/recipe/Recipe.h"
#include "runtime/support/Error.h"
#include "tools/lib/compiler/Batching.h"

#include "mlir/AsmParser/AsmParser.h"
#include "mlir/AsmParser/AsmParserState.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/Support/SourceMgr.h"

#include <fmt/ranges.h>

using namespace mlir;

namespace lfc {
namespace {

[[noreturn]] void refuseMismatch(Operation *op, const std::string &mismatch) {
  throw InputError("{}: {}. Use the settings that the graph was printed with, or print one for "
                   "these with `lfc compile RECIPE graph=none --emit=model` and edit that",
                   placeOf(op->getLoc()), mismatch);
}

void fitToTask(CompileOptions &options, func::FuncOp task, const ModelTraits &traits) {
  auto batch = task->getAttrOfType<graph::BatchAttr>(graph::batchKey);
  if (batch.getSequence() != options.seqLength)
    refuseMismatch(task, fmt::format("the graph is for seq_length={}, but the recipe has {}",
                                     batch.getSequence(), options.seqLength));
  graph::InputOp tokens = *llvm::find_if(task.getOps<graph::InputOp>(), [](graph::InputOp input) {
    return input.getName() == "tokens";
  });
  ArrayRef<int64_t> shape = graph::shapeOf(tokens);
  int64_t dp = options.parallel.dp;
  int64_t sequences = shape[0] * shape[1] / options.seqLength / options.objective.sideCount();
  if (options.choosesMicroBatch && task.getName() == "train")
    options.microBatchSize = std::max<int64_t>(sequences / dp, 1);
  if (sequences != options.microBatchSize * dp)
    refuseMismatch(tokens, fmt::format("the graph is for micro_batch_size x parallel.dp = {}, but "
                                       "the recipe has {} x {}",
                                       sequences, options.microBatchSize, dp));
  if (options.globalBatchSize % sequences != 0)
    refuseMismatch(tokens, fmt::format("the graph is for micro_batch_size x parallel.dp = {}, "
                                       "which must divide global_batch_size, {}",
                                       sequences, options.globalBatchSize));
  models::BatchShape needed = batchShapeOf(options, traits);
  std::tuple has(shape[0], shape[1], batch.getSlots(), batch.getCounted());
  if (std::tuple needs(needed.batchSize, needed.length, needed.slots, needed.counted); has != needs)
    refuseMismatch(task, fmt::format("the micro-batch's (rows, length, slots, counted) are {}, but "
                                     "target, parallel.dp and global_batch_size make them {}",
                                     has, needs));
}

} // namespace

OwningOpRef<ModuleOp> parseGraph(const GraphFile &file, MLIRContext *context) {
  llvm::SourceMgr source;
  source.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBuffer(file.text, file.path), {});
  Block block;
  AsmParserState parsed;
  if (failed(parseAsmSourceFile(source, &block, {context, /*verifyAfterParse=*/false}, &parsed)))
    return nullptr;
  for (const AsmParserState::OperationDefinition &each : parsed.getOpDefs()) {
    auto [line, column] = source.getLineAndColumn(each.loc.Start);
    Location place = FileLineColLoc::get(context, file.path, line, column);
    each.op->setLoc(FusedLoc::get(context, {place, each.op->getLoc()}));
    // The ops' own verifiers divide by sizes.
    for (Type type : each.op->getResultTypes())
      if (auto tensor = dyn_cast<RankedTensorType>(type);
          tensor && llvm::is_contained(tensor.getShape(), 0)) {
        each.op->emitOpError() << "has " << type << ", but sizes must be above 0";
        return nullptr;
      }
  }
  if (!llvm::hasSingleElement(block) || !isa<ModuleOp>(block.front())) {
    emitError(FileLineColLoc::get(context, file.path, 1, 1))
        << "the file must hold one module, as `lfc compile --emit=model` writes it";
    return nullptr;
  }
  OwningOpRef<ModuleOp> module = cast<ModuleOp>(block.front());
  module->getOperation()->remove();
  return succeeded(verify(*module)) ? std::move(module) : nullptr;
}

void forgetLines(ModuleOp module) {
  module.walk([](Operation *op) {
    llvm::SetVector<Location> names;
    op->getLoc()->walk([&](Location part) {
      if (isa<NameLoc>(part))
        names.insert(part);
      return WalkResult::advance();
    });
    op->setLoc(FusedLoc::get(op->getContext(), names.getArrayRef()));
  });
}

std::string placeOf(Location location) {
  if (auto line = location->findInstanceOf<FileLineColLoc>())
    return fmt::format("{}:{}:{}", line.getFilename().str(), line.getLine(), line.getColumn());
  std::string text;
  llvm::raw_string_ostream(text) << location;
  return text;
}

std::vector<std::string> settingsInGraph(const CompileOptions &options) {
  using models::Task;
  const models::Objective &objective = options.objective;
  bool tunes = objective.task != Task::Pretrain;
  std::vector<std::string> settings;
  auto add = [&](bool matters, std::string_view key, const auto &value) {
    if (matters)
      settings.push_back(fmt::format("{}={}", key, value));
  };
  add(tunes, "task", taskName(static_cast<schema::Objective>(objective.task)));
  add(objective.packed, "data.pack", true);
  add(objective.patchBudget.has_value(), "data.patch_budget", objective.patchBudget.value_or(0));
  add(objective.task == Task::Dpo, "dpo", describe(objective.preference));
  add(objective.task == Task::Dpo, "global_batch_size", options.globalBatchSize);
  const auto usual = recipe::describe(models::Balancing());
  for (const auto &[key, value] : recipe::describe(options.balancing))
    add(value != usual.at(key), key, value);
  // These two decide whether the head gathers its targets, and whether pairs share their prompts.
  add(tunes && options.parallel.cp > 1, "parallel.cp", options.parallel.cp);
  add(objective.sideCount() == 2 && options.target.gpu, "target", "a GPU");
  return settings;
}

void fitToGraph(CompileOptions &options, ModuleOp model) {
  std::vector<std::string> has = graph::modelFactsOf(model).builtFor;
  if (std::vector<std::string> needs = settingsInGraph(options);
      !std::ranges::is_permutation(has, needs))
    refuseMismatch(model, fmt::format("the graph is built_for [{}], but the recipe has [{}]",
                                      fmt::join(has, ", "), fmt::join(needs, ", ")));
  ModelTraits traits(model);
  for (StringRef name : {"train", "evaluate"})
    fitToTask(options, model.lookupSymbol<func::FuncOp>(name), traits);
}

} // namespace lfc
