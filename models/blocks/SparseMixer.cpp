#include "models/blocks/Router.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

struct Pick {
  Tensor isPicked, weights;
};

/// `open` is the logits without a gradient, and minus infinity for an expert that is taken.
Pick pickOne(ModelBuilder &b, const std::string &site, Tensor logits, Tensor open, double epsilon) {
  const int64_t experts = logits.shape().back();
  Tensor never = open.filled(-INFINITY), own = logits.apply<DetachOp>();
  Tensor best = open.reduce(ReduceKind::Max, 2).alongRows(experts);
  Tensor size = select(less(own, -own), -own, own);
  Tensor gap = (best - own) / select(less(size, best), best, size);
  Tensor near = select(less(gap.filled(2 * epsilon), gap), never, open), isNear = less(never, near);
  Tensor exponentials = keepWhere(isNear, keepWhere(isNear, logits - best).apply<math::ExpOp>());
  Tensor weights = exponentials / exponentials.rowSum().alongRows(experts);
  if (!b.isStochastic())
    return {isInTopK(near, 1), weights};

  Tensor state = b.randomState("hidden_dropout", site);
  Tensor exponential =
      -atLeast(b.microBatch().random(state, logits.shape()), 0x1p-25).apply<math::LogOp>();
  // Heun's rule: three times in four, a pick other than the best has a third of its weight, though
  // all of its gradient.
  Tensor uniform = b.microBatch().random(state, logits.shape().drop_back(), 1).alongRows(experts);
  Tensor cut =
      select(less(uniform.filled(0.75), uniform), uniform.filled(0), uniform.filled(0.6667));
  Tensor lost = keepWhere(less(near, best), (weights * cut).apply<DetachOp>());
  return {isInTopK(near - exponential.apply<math::LogOp>(), 1), weights - lost};
}

} // namespace

Picks sparseMixer(ModelBuilder &b, const std::string &name, Tensor logits, double epsilon) {
  Tensor open = logits.apply<DetachOp>();
  Pick first = pickOne(b, name + ".first", logits, open, epsilon);
  Pick second = pickOne(b, name + ".second", logits,
                        select(first.isPicked, open.filled(-INFINITY), open), epsilon);
  return {select(first.isPicked, open.filled(0),
                 select(second.isPicked, open.filled(1), open.filled(2))),
          select(first.isPicked, first.weights, second.weights)};
}

} // namespace lfc::models
