#include "models/objectives/LmHead.h"
#include "models/objectives/Objectives.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

void addScores(ModelBuilder &b, Tensor logits) {
  int64_t size = logits.shape().back();
  Tensor isTarget = equal(b.iota(logits.shape(), 2), b.tokenInput("targets").alongRows(size));
  Tensor below = logits - logits.reduce(ReduceKind::Max, 2).alongRows(size);
  Tensor picked = keepWhere(isTarget, below).rowSum();
  b.report("shortfalls", -picked);
  b.report("log_probabilities", picked - below.apply<math::ExpOp>().rowSum().apply<math::LogOp>());
}

/// [replicas, sequences, hidden], at the last token of each sequence's chunk.
Tensor atLastTokens(ModelBuilder &b, Tensor hidden) {
  if (b.batch.length == b.batch.slots)
    return hidden;
  Tensor sources = b.microBatch().batchInput("last_tokens", b.batch.slots, b.getI32Type());
  Type type = typeOf(hidden).clone({b.batch.batchSize, b.batch.slots, hidden.shape().back()});
  return b(MoveRowsOp::create(b, type, hidden, sources, b.tokenInput("tokens").filled(-1)));
}

/// Gumbel's noise, -log(-log(1 - u)). Near 0, where the rare tokens win, a series keeps u's digits.
Tensor gumbelNoise(ModelBuilder &b, ArrayRef<int64_t> shape) {
  Tensor draws = b.microBatch().batchInput("draws", shape[1], b.getI32Type());
  Tensor uniform = b(RandomAtOp::create(b, RankedTensorType::get(shape, b.getF32Type()),
                                        b.randomState("sampling", "tokens"),
                                        draws.alongRows(shape[2]), b.iota(shape, 2), shape[2], 0));
  Tensor middle = uniform + 0x1p-25;
  Tensor exponential = select(less(uniform, uniform.filled(1e-3)), middle * (middle * 0.5 + 1),
                              -(1 - uniform).apply<math::LogOp>());
  return -exponential.apply<math::LogOp>();
}

/// The token with the greatest logit over the temperature plus noise is a draw from their softmax.
/// Reports [replicas, 3, sequences]: the tokens, their log-probabilities, and the entropies.
void addDraws(ModelBuilder &b, Tensor logits) {
  b.setName("sampler");
  const int64_t size = logits.shape().back();
  Tensor temperature = b.scalarInput("temperature"), one = temperature.filled(1);
  Tensor isGreedy = equal(temperature, temperature.filled(0));
  Tensor below = (logits - logits.reduce(ReduceKind::Max, 2).alongRows(size)) *
                 (one / select(isGreedy, one, temperature));
  Tensor noisy = below + gumbelNoise(b, logits.shape()) * (one - onesWhere(isGreedy));
  noisy = b(CopyOp::create(b, noisy, /*fence=*/true)); // or none might equal the greatest
  Tensor isBest = equal(noisy, noisy.reduce(ReduceKind::Max, 2).alongRows(size));
  Tensor ids = b.iota(logits.shape(), 2).widened();
  Tensor token = -select(isBest, -ids, ids.filled(-size)).reduce(ReduceKind::Max, 2);

  Tensor weights = below.apply<math::ExpOp>(), total = weights.rowSum();
  Tensor lse = total.apply<math::LogOp>();
  Tensor logProbability = keepWhere(equal(ids, token.alongRows(size)), below).rowSum() - lse;
  Tensor entropy = lse - (weights * below).rowSum() / total;
  auto line = [](Tensor each) { return each.reshape({each.shape()[0], 1, each.shape()[1]}); };
  b.report("draws", concat({line(token), line(logProbability), line(entropy)}, 1));
}

} // namespace

void addGenerationOutputs(ModelBuilder &b, const ModelOutput &model, Config &config) {
  if (b.mode == ModelBuilder::Mode::Encode)
    return b.report("cells", model.hidden);
  if (b.objective.task == Task::Generate && isRewardModel(config))
    return b.report("rewards", rewardsOf(b, model, atLastTokens(b, model.hidden)));
  const LmHead head(b, model);
  if (b.mode == ModelBuilder::Mode::Score)
    addScores(b, head.logits(model.hidden));
  Tensor logits = head.logits(atLastTokens(b, model.hidden));
  if (b.objective.task == Task::Generate)
    b.report("logits", logits);
  addDraws(b, logits);
}

} // namespace lfc::models
