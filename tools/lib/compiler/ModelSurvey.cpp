#include "tools/lib/compiler/ModelSurvey.h"

#include "passes/partition/Fit.h"
#include "passes/schedule/Stages.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc {
namespace {

/// `costs` are by depth.
std::vector<int64_t> representativesOf(ModuleOp model, Block &graph, ArrayRef<double> costs) {
  SymbolTable symbols(model);
  std::vector<int64_t> trained(costs.size() - 2), representatives(trained.size());
  for (auto weight : graph.getOps<WeightOp>())
    if (std::optional<int64_t> layer = layerOf(weight);
        layer &&
        optimizerOf(symbols.lookup<ParameterOp>(weight.getParameter())) != Optimizer::Frozen)
      trained[*layer] += weight.getType().getNumElements();
  std::map<std::pair<double, int64_t>, int64_t> lastOfKind;
  for (int64_t layer = std::ssize(trained) - 1; layer >= 0; --layer)
    representatives[layer] =
        lastOfKind.try_emplace({costs[layer + 1], trained[layer]}, layer).first->second;
  return representatives;
}

ScheduleSurvey surveySchedule(const Parallelism &p, int64_t microBatches, ArrayRef<double> costs) {
  passes::Schedule schedule = *passes::Schedule::named(p.schedule, p.pp, p.chunks, microBatches,
                                                       /*forwardOnly=*/false, /*pairs=*/p.ep > 1);
  ScheduleSurvey survey;
  int64_t firstLayer = 0;
  for (int64_t layers :
       p.layers.empty() || p.pp == 1 ? passes::balanceStages(costs, schedule.stages()) : p.layers) {
    survey.stages.push_back({schedule.rankOf(std::ssize(survey.stages)), firstLayer, layers});
    firstLayer += layers;
  }

  std::vector<const passes::Turn *> turns;
  for (const std::vector<passes::Turn> &order : schedule.turns())
    llvm::append_range(turns, llvm::make_pointer_range(order));
  std::ranges::sort(turns, {}, &passes::Turn::end);
  // The micro-batches that each part of each stage has finished.
  std::vector<std::array<int64_t, 3>> done(survey.stages.size());
  for (const passes::Turn *turn : turns) {
    std::vector<ScheduleSurvey::Work> &works = survey.turns.emplace_back();
    for (auto [piece, microBatch] : turn->works) {
      auto first = static_cast<int64_t>(piece.first), last = static_cast<int64_t>(piece.last);
      works.push_back({piece.stage, microBatch, first, last});
      for (int64_t maker = first; maker <= last; ++maker) {
        int64_t made = ++done[piece.stage][maker];
        for (int64_t reader = maker + 1; reader < 3; ++reader) {
          double &most = survey.stages[piece.stage].inFlight[maker + reader - 1];
          most = std::max(most, static_cast<double>(made - done[piece.stage][reader]));
        }
      }
    }
  }
  return survey;
}

} // namespace

ModelSurvey surveyModel(ModuleOp model) {
  passes::ModelSizes sizes(model);
  Block &graph = (*model.getOps<func::FuncOp>().begin()).front(); // the one that trains
  std::vector<double> costs = passes::Anchors(graph, sizes.layers).costs();
  return {sizes.layers, sizes.experts, representativesOf(model, graph, costs),
          [sizes](const Parallelism &parallel, int64_t microBatchSize) {
            passes::ModelSizes batch = sizes;
            batch.tokens *= microBatchSize * parallel.dp;
            return passes::findConflict(parallel, batch);
          },
          [costs](const Parallelism &parallel, int64_t microBatches) {
            return surveySchedule(parallel, microBatches, costs);
          }};
}

} // namespace lfc
