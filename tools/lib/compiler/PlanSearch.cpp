#include "tools/lib/compiler/PlanSearch.h"

#include "runtime/support/Error.h"
#include "tools/lib/compiler/Excerpt.h"
#include "tools/lib/compiler/RecomputeSearch.h"
#include "tools/lib/report/pages/Figures.h"

#include "mlir/IR/Verifier.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace lfc {
namespace {

using pages::formatBytes;

/// By their matmuls: cheaper ops may be repeated on other ranks.
std::vector<std::vector<int64_t>> layersOfRanks(ModuleOp module) {
  std::vector<std::vector<int64_t>> all;
  for (const exec::Program &program : exec::programsOf(module)) {
    std::set<int64_t> layers;
    for (func::FuncOp task : program.tasks)
      for (auto gemm : task.getOps<exec::GemmOp>())
        if (std::optional<int64_t> layer = graph::layerOf(gemm))
          layers.insert(*layer);
    all.emplace_back(layers.begin(), layers.end());
  }
  return all;
}

/// Says what exceeds `memoryLimit`, and the ways out.
[[noreturn]] void refuseFootprint(const Footprint &footprint, const CompileOptions &options,
                                  double expertReserve) {
  const codegen::Target &target = options.target;
  std::string mode = options.recompute == "auto" ? "full" : options.recompute;
  const exec::MemoryUse &use = footprint.arena;
  std::vector<std::string> shares;
  for (auto [kind, bytes] : llvm::enumerate(use.byKind))
    if (bytes > 0)
      shares.push_back(stringifyMemoryKind(static_cast<graph::MemoryKind>(kind)).str() + " " +
                       formatBytes(bytes));
  if (footprint.communicatorBytes > 0)
    shares.push_back("communicators " + formatBytes(footprint.communicatorBytes));
  if (footprint.offloadedBytes > 0)
    shares.push_back("offloaded to the same memory " + formatBytes(footprint.offloadedBytes));
  uint64_t fixed = footprint.offloadedBytes;
  for (auto kind :
       {graph::MemoryKind::Weights, graph::MemoryKind::Gradients, graph::MemoryKind::Optimizer})
    fixed += use.byKind[static_cast<size_t>(kind)];
  std::string wayOut =
      mode == "full" ? "Lower micro_batch_size or seq_length, raise parallel.tp or parallel.cp"
                     : "Set recompute=auto, lower micro_batch_size or seq_length";
  if (options.parallel.ep > 1 && expertReserve != 1 && options.parallel.epReserve)
    wayOut = "Set parallel.ep_reserve=auto and recompute=auto, lower micro_batch_size";
  if (use.byKind[static_cast<size_t>(graph::MemoryKind::Cache)] > 0)
    wayOut = "Lower seq_length or sampling_batch_size, raise parallel.tp";
  if (fixed > *options.memoryLimit)
    wayOut = "It is too large even without activations: share the model among more ranks "
             "(parallel.dp with parallel.zero=3, parallel.tp, parallel.pp, parallel.ep)";
  if (target.gpu && !options.offload.optimizer)
    wayOut += ", set offload=[optimizer]";
  else if (target.gpu && !options.offload.activations && fixed <= *options.memoryLimit)
    wayOut += ", set offload=[optimizer,activations]";
  if (!options.optimization.packsState && !options.lora && fixed > *options.memoryLimit)
    wayOut += ", set optimizer.state=8bit";
  if (footprint.communicatorBytes > *options.memoryLimit)
    wayOut = "The communicators alone exceed it: use fewer kinds of parallelism";
  if (options.lora && !options.lora->nf4 && fixed > *options.memoryLimit)
    wayOut += ", set lora.base=nf4";
  if (options.graph)
    wayOut += " (and print the graph again for another batch)";
  if (options.objective.task == models::Task::Generate)
    wayOut = "Lower --batch or --length, raise parallel.tp";
  throw InputError("the plan needs {} with recompute={}, but memory_limit is {}. It holds {}. "
                   "{}, or raise memory_limit",
                   formatBytes(footprint.total()), mode, formatBytes(*options.memoryLimit),
                   llvm::join(shares, ", "), wayOut);
}

} // namespace

/// Routers that are being balanced seldom send a rank twice its share, so to reserve only that
/// costs less than to recompute.
void PlanSearch::search() {
  for (int64_t size : frontEnd.sizesToTry()) {
    options.microBatchSize = size;
    if (fits())
      return;
  }
  if (choosesReserve()) {
    pipeline.expertReserve = 2;
    if (fits())
      return;
  }
  if (choosesRecompute() && searchRecompute())
    return;
  if (choosesReserve()) {
    pipeline.expertReserve = 1;
    if (fits() && choosesRecompute()) {
      pipeline.recompute = {};
      if (!fits())
        searchRecompute();
    }
  }
}

void PlanSearch::plan() {
  search();
  if (!isWithinLimit())
    refuseFootprint(fullest(), options, pipeline.expertReserve);
  runner.check(verify(*program));
  runner.run(*program, pipeline, plannedStage, finalStage);
}

void PlanSearch::lower(StringRef last) {
  program = nullptr; // a large model's plan is not held beside the next
  program = frontEnd.makeModel();
  StringRef reached = verifiedStage;
  if (!onlyLayers.empty()) { // once the recipe's patterns have found their tensors
    runner.run(*program, pipeline, std::exchange(reached, adaptedStage), adaptedStage);
    keepOnlyLayers(*program, onlyLayers);
  }
  runner.run(*program, pipeline, reached, last);
}

/// Plans with the present choices. Verifying takes half of the time, so only the first plan has
/// each of its passes verified, and the last its result.
bool PlanSearch::fits() {
  lower(plannedStage);
  runner.verifiesEachPass = false;
  footprints.clear();
  for (const exec::Program &each : exec::programsOf(*program))
    footprints.emplace_back(each, options.target);
  program->walk([&](Operation *op) { effort += exec::isCommand(op) ? 1 : 0; });
  return isWithinLimit() || (sampleFewer() && fits());
}

/// Where the arena is fullest in sampling, no choice of training's can help.
bool PlanSearch::sampleFewer() {
  const auto &bytes = fullest().arena.byKind;
  const int64_t cache = bytes[static_cast<size_t>(graph::MemoryKind::Cache)];
  if (!choosesSamplingBatch || cache == 0)
    return false;
  const int64_t now = samplingBatchSizeOf(options), unit = options.parallel.tp;
  const int64_t each = (cache + bytes[static_cast<size_t>(graph::MemoryKind::Activations)]) / now;
  const auto excess = static_cast<int64_t>(fullest().total() - *options.memoryLimit);
  options.samplingBatchSize =
      std::max(unit, (now - llvm::divideCeilSigned(excess, each)) / unit * unit);
  return samplingBatchSizeOf(options) < now;
}

/// Goes on from a plan that recomputes nothing, and keeps its pipeline stages.
bool PlanSearch::searchRecompute() {
  if (auto counts = (*program)->getAttrOfType<DenseI64ArrayAttr>(dist::layersKey))
    pipeline.parallel.layers = counts.asArrayRef().vec();
  RecomputeSearch search(layersOfRanks(*program), *options.memoryLimit);
  bool found = false;
  while (search.revise(llvm::map_to_vector(footprints, std::mem_fn(&Footprint::total)))) {
    pipeline.recompute = search.proposal();
    found = fits();
  }
  return found;
}

} // namespace lfc
