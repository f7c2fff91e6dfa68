#include "tools/lib/compiler/ModelSurvey.h"

#include "passes/Passes.h"
#include "passes/partition/Fit.h"
#include "passes/schedule/Stages.h"

#include "mlir/Pass/PassManager.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc {
namespace {

using Fate = OpSurvey::Fate;
using OpKind = OpSurvey::Kind;

double elementsOf(Value value) { return static_cast<double>(typeOf(value).getNumElements()); }

void addParameters(ModuleOp model, ModelSurvey &survey) {
  double all = 0, trained = 0;
  for (auto parameter : model.getOps<ParameterOp>()) {
    auto axes = parameter.getAxes().getAsValueRange<StringAttr>();
    auto count = static_cast<double>(parameter.getType().getNumElements());
    (llvm::is_contained(axes, "experts")      ? survey.expertParameters
     : llvm::is_contained(axes, "vocabulary") ? survey.outerParameters
                                              : survey.layerParameters) += count;
    all += count;
    trained += optimizerOf(parameter) != Optimizer::Frozen ? count : 0;
  }
  survey.trainedShare = trained / all;
}

OpSurvey surveyOp(Operation *op, ModelSurvey &survey) {
  OpSurvey own{.flops = costOf(op).flops, .outputs = elementsOf(op->getResult(0))};
  for (Value operand : op->getOperands())
    (operand.getDefiningOp<WeightOp>() ? own.weights : own.inputs) += elementsOf(operand);
  for (auto [mode, fate] : llvm::enumerate(own.fates))
    if (!cast<RecomputeOpInterface>(op).isSaved(static_cast<Checkpointing>(mode)))
      fate = Fate::Recomputed;

  if (isa<AttentionOp, ScanOp>(op)) {
    own.kind = OpKind::Attention;
    survey.queries += own.outputs;
    survey.keysAndValues += isa<AttentionOp>(op) ? own.inputs - elementsOf(op->getOperand(0)) : 0;
  } else if (auto experts = dyn_cast<ExpertsOp>(op)) {
    // It will be two grouped GEMMs, which selective checkpointing drops too.
    double pairs = elementsOf(experts.getIds());
    double routed = pairs * survey.hidden, inner = pairs * columnsOf(shapeOf(experts.getDown()));
    own.kind = OpKind::Experts;
    own.inputs = routed + inner;
    own.outputs = routed + inner * static_cast<double>(shapeOf(experts.getGateUp())[1]);
    own.fates[1] = own.fates[2];
    survey.routed += routed;
  } else if (auto head = dyn_cast<LossHeadOp>(op)) {
    own.kind = OpKind::Head;
    survey.vocabulary = static_cast<double>(shapeOf(head.getWeight())[0]);
  }
  return own;
}

void addOps(Block &graph, ModelSurvey &survey) {
  std::vector<OpSurvey> ops;
  for (Operation &op : graph)
    if (costOf(&op).flops > 0)
      ops.push_back(surveyOp(&op, survey));
    else if (auto lookUp = dyn_cast<EmbeddingOp>(op))
      survey.hidden = std::max<double>(survey.hidden, columnsOf(shapeOf(lookUp)));
    else if (isa<BoundaryOp>(op) && !ops.empty() && ops.back().kind == OpKind::Dense)
      ops.back().fates.fill(Fate::Unread); // it is only added to the residual stream
  for (const OpSurvey &op : ops)
    ++survey.ops[op];
}

/// From the table that the compiler would follow, and the stages that it would cut.
ScheduleSurvey surveySchedule(const Parallelism &p, int64_t microBatches, ArrayRef<double> costs) {
  using passes::Part;
  passes::Schedule schedule = *passes::Schedule::named(p.schedule, p.pp, p.chunks, microBatches,
                                                       /*forwardOnly=*/false, /*pairs=*/false);
  std::vector<int64_t> layers =
      p.layers.empty() || p.pp == 1 ? passes::balanceStages(costs, schedule.stages()) : p.layers;
  struct Held {
    double inFlight = 0, deferred = 0;
  };
  std::vector<Held> now(layers.size()), most(layers.size());
  int64_t end = 0;
  for (const std::vector<passes::Turn> &turns : schedule.turns())
    for (const passes::Turn &turn : turns) {
      auto [stage, first, last] = turn.works.front().piece;
      auto &[inFlight, deferred] = now[stage];
      inFlight += first == Part::Forward ? 1 : 0;
      deferred += last == Part::InputGradient ? 1 : first == Part::WeightGradient ? -1 : 0;
      most[stage] = {std::max(most[stage].inFlight, inFlight),
                     std::max(most[stage].deferred, deferred)};
      inFlight -= first != Part::WeightGradient && last != Part::Forward ? 1 : 0;
      end = std::max(end, turn.end);
    }

  // Each of a stage's three parts takes one unit of the table's time.
  ScheduleSurvey survey{std::vector<ScheduleSurvey::Rank>(p.pp),
                        double(end * p.pp) / double(3 * schedule.stages()) - double(microBatches)};
  for (auto [stage, count, held] : llvm::enumerate(layers, most)) {
    ScheduleSurvey::Rank &rank = survey.ranks[schedule.rankOf(static_cast<int64_t>(stage))];
    rank = {rank.layers + double(count), stage + 1 == layers.size(),
            rank.inFlight + double(count) * held.inFlight,
            rank.deferred + double(count) * held.deferred};
  }
  return survey;
}

} // namespace

ModelSurvey surveyModel(ModuleOp model) {
  passes::ModelSizes sizes(model);
  ModelSurvey survey{.layers = sizes.layers,
                     .experts = sizes.experts,
                     .kvHeads = sizes.heads.empty() ? 1 : sizes.heads.begin()->second,
                     .tokens = static_cast<double>(sizes.tokens)};
  addParameters(model, survey);
  PassManager merging(model.getContext());
  merging.addPass(passes::createBuildMesh());
  merging.addPass(passes::createMergeProjections());
  std::ignore = merging.run(model); // a model that fails is refused when a layout is compiled
  Block &graph = (*model.getOps<func::FuncOp>().begin()).front(); // the one that trains
  addOps(graph, survey);

  survey.findConflict = [sizes](const Parallelism &parallel, int64_t microBatchSize) {
    passes::ModelSizes batch = sizes;
    batch.tokens *= microBatchSize * parallel.dp;
    return passes::findConflict(parallel, batch);
  };
  using Key = std::tuple<std::string, int64_t, int64_t, int64_t>;
  survey.scheduleOf = [costs = passes::Anchors(graph, sizes.layers).costs(),
                       known = std::make_shared<std::map<Key, ScheduleSurvey>>()](
                          const Parallelism &p, int64_t microBatches) -> const ScheduleSurvey & {
    // Further rounds of pp micro-batches only repeat the steady state, of which GPipe has none.
    if (p.schedule != "gpipe")
      microBatches = std::min(microBatches, 2 * p.pp + microBatches % p.pp);
    auto [found, isNew] = known->try_emplace({p.schedule, p.pp, p.chunks, microBatches});
    if (isNew)
      found->second = surveySchedule(p, microBatches, costs);
    return found->second;
  };
  return survey;
}

} // namespace lfc
