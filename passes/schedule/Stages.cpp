#include "passes/schedule/Stages.h"

#include "dialects/dist/Dist.h"
#include "dialects/graph/Fusion.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {
namespace {

/// What reading or writing an element of a table costs: about a GPU's ratio of the two rates.
constexpr double flopsPerElementMoved = 1000;

double workOf(Operation *op) {
  Cost cost = costOf(op);
  return cost.flops + cost.recomputedFlops + flopsPerElementMoved * cost.gathered;
}

/// The ops that nothing but a weight's gradient needs, with the gathers that feed them alone.
DenseSet<Operation *> findDeferrable(Block &block) {
  DenseSet<Operation *> deferrable;
  for (Operation &op : llvm::reverse(block)) {
    auto collective = dyn_cast<dist::CollectiveOp>(op);
    bool regathers = collective && collective.getKind() == dist::CollectiveKind::AllGather &&
                     phaseOf(&op) != Phase::Forward;
    if ((phaseOf(&op) == Phase::WeightGradient || regathers) &&
        llvm::all_of(op.getUsers(), [&](Operation *user) { return deferrable.contains(user); }))
      deferrable.insert(&op);
  }
  return deferrable;
}

} // namespace

Anchors::Anchors(Block &block, int64_t layers) : depthCosts(layers + 2) {
  DenseSet<Operation *> deferrable = findDeferrable(block);
  // What each op that follows from a weight has behind it.
  struct Past {
    bool layer = false, backwardLayer = false;
    Part part = Part::Forward;
    bool tokens = false; ///< whether they have come in, by a look-up or a matmul
  };
  DenseMap<Operation *, Past> pasts;

  for (Operation &op : block.without_terminator()) {
    bool follows = isa<WeightOp>(op) || op.getNumResults() == 0;
    Past past;
    for (Value operand : op.getOperands())
      if (auto found = pasts.find(operand.getDefiningOp()); found != pasts.end()) {
        follows = true;
        past = {past.layer || found->second.layer,
                past.backwardLayer || found->second.backwardLayer,
                std::max(past.part, found->second.part), past.tokens || found->second.tokens};
      }
    if (!follows)
      continue;
    Phase phase = phaseOf(&op);
    if (phase != Phase::Forward)
      past.part =
          std::max(past.part, isLibraryCall(&op) && deferrable.contains(&op) ? Part::WeightGradient
                                                                             : Part::InputGradient);
    past.tokens |= isLibraryCall(&op) || isa<EmbeddingOp>(op);
    // Nothing says where a function of weights alone belongs, but for its layer.
    bool goesWithUsers = !past.tokens && !layerOf(&op) && op.getNumResults() > 0;
    if (isFree(&op) || isa<WeightOp>(op) || goesWithUsers) {
      pasts[&op] = past;
      continue;
    }

    // Outside the layers, an op comes after them if it needs their forward pass, and not their
    // backward pass.
    bool backward = phase == Phase::InputGradient || phase == Phase::WeightGradient;
    int64_t depth = past.layer && !past.backwardLayer ? layers + 1 : 0;
    if (std::optional<int64_t> layer = layerOf(&op)) {
      depth = *layer + 1;
      past.layer = true;
      past.backwardLayer |= backward;
    }
    // A value is rounded where it is made, so that it is the narrow one that travels.
    if (const Anchor *source =
            isa<arith::TruncFOp>(op) ? find(op.getOperand(0).getDefiningOp()) : nullptr)
      depth = source->depth;
    pasts[&op] = past;
    anchors[&op] = {depth, past.part};
    depthCosts[depth] += workOf(&op);
  }
}

std::vector<int64_t> balanceStages(ArrayRef<double> costs, int64_t stages) {
  int64_t layers = std::ssize(costs) - 2;
  std::vector<double> before = {0}; // the cost of the first n layers
  for (double cost : costs.slice(1, layers))
    before.push_back(before.back() + cost);
  auto costOfStage = [&](int64_t stage, int64_t begin, int64_t end) {
    return before[end] - before[begin] + (stage == 0 ? costs.front() : 0) +
           (stage == stages - 1 ? costs.back() : 0);
  };

  // best[n] is the least score of the stages so far with n layers among them.
  constexpr double slack = 1 + 1e-9;
  std::vector<std::vector<int64_t>> begins(stages, std::vector<int64_t>(layers + 1));
  auto solve = [&](double limit, auto combine) {
    std::vector<double> best(layers + 1, INFINITY);
    best[0] = 0;
    for (int64_t stage = 0; stage < stages; ++stage)
      for (int64_t end = layers; end >= 0; --end) {
        double least = INFINITY;
        for (int64_t begin = end; begin >= 0 && costOfStage(stage, begin, end) <= limit; --begin)
          if (double score = combine(best[begin], costOfStage(stage, begin, end));
              score <= least * slack) {
            least = score;
            begins[stage][end] = begin;
          }
        best[end] = least;
      }
    return best.back();
  };
  double slowest = solve(INFINITY, [](double a, double cost) { return std::max(a, cost); });
  solve(slowest * slack, [](double a, double cost) { return a + cost * cost; });

  std::vector<int64_t> counts(stages);
  for (int64_t stage = stages - 1, end = layers; stage >= 0; end -= counts[stage--])
    counts[stage] = end - begins[stage][end];
  return counts;
}

} // namespace lfc::passes
