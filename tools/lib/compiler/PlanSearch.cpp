#include "tools/lib/compiler/PlanSearch.h"

#include "tools/lib/compiler/RecomputeSearch.h"

#include "mlir/IR/Verifier.h"

#include <set>

using namespace mlir;

namespace lfc {
namespace {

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
  runner.run(*program, pipeline, verifiedStage, last);
}

/// Plans with the present choices. Verifying takes half of the time, so only the first plan has
/// each of its passes verified, and the last its result.
bool PlanSearch::fits() {
  lower(plannedStage);
  runner.verifiesEachPass = false;
  footprints = footprintsOf(*program, options.target);
  program->walk([&](Operation *op) { effort += exec::isCommand(op) ? 1 : 0; });
  return isWithinLimit();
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
