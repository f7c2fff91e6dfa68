#include "models/objectives/LmHead.h"
#include "models/objectives/Objectives.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

/// Each tensor is [batch, sequence], and adds nothing to the loss where a token has no target.
class PolicyLoss {
public:
  PolicyLoss(ModelBuilder &b, Tensor logProbs)
      : b(b), settings(b.objective.policy), batch(b.microBatch()), logProbs(logProbs),
        isOnPolicy(b.objective.rollouts.iterations == 1), advantages(input("advantages")),
        logRatios(logProbs -
                  (isOnPolicy ? logProbs.apply<DetachOp>() : input("sampled_log_probabilities"))) {}

  void add() {
    Tensor losses = settings.loss == "cispo" ? truncatedLosses() : clippedLosses();
    if (settings.beta != 0) {
      Tensor behind = logProbs.apply<ReferenceOp>() - logProbs;
      Tensor divergences = (behind.apply<math::ExpOp>() - behind + -1) * ratioOf(logRatios);
      b.report("kl", divergences.sum(), "target_count");
      losses = losses + divergences * settings.beta;
    }
    bool isByToken = settings.loss == "dapo" || settings.loss == "cispo";
    Tensor sum = settings.loss == "grpo" ? meansOf(losses).sum() : losses.sum();
    if (settings.loss == "dr_grpo")
      sum = sum * (1.0 / static_cast<double>(b.objective.rollouts.maxTokens));
    StringRef divisor = isByToken ? "target_count" : "row_count";
    b.report("loss", sum, divisor);
    MinimizeOp::create(b, sum / b.scalarInput(divisor));
  }

private:
  Tensor input(StringRef name) const {
    return batch.sequenceInput(name, logProbs.shape(), b.getF32Type(),
                               batch.extent("tokens", b.batch.length));
  }

  /// Over each completion's tokens.
  Tensor meansOf(Tensor each) const {
    Tensor targets = b.tokenInput("targets");
    return batch.sumBySequence(each) /
           atLeast(batch.sumBySequence(onesWhere(less(targets.filled(-1), targets))), 1);
  }

  /// On policy the exponent is 0, where 1 + x has the same value and slope. The gradient then needs
  /// no logits, so the head makes them only once.
  Tensor ratioOf(Tensor exponent) const {
    return isOnPolicy ? exponent + 1 : exponent.apply<math::ExpOp>();
  }

  Tensor importanceRatios() const {
    return settings.weighsSequences ? batch.forTokens(ratioOf(meansOf(logRatios)))
                                    : ratioOf(logRatios);
  }

  Tensor scalarForTokens(StringRef name) const {
    return b.scalarInput(name).forEachRow(logProbs.shape());
  }

  /// PPO's: a ratio that has gone far enough in its advantage's direction has no gradient.
  Tensor clippedLosses() const {
    Tensor ratios = importanceRatios();
    if (isOnPolicy) {
      reportClipped(Tensor());
      return -(ratios * advantages);
    }
    Tensor bounds = select(less(advantages, advantages.filled(0)),
                           1 - scalarForTokens("epsilon_low"), scalarForTokens("epsilon_high") + 1);
    Tensor isClipped = less(bounds * advantages, ratios * advantages);
    reportClipped(isClipped);
    return -(select(isClipped, bounds, ratios) * advantages);
  }

  /// CISPO's: the ratio is a capped weight, and every token keeps its gradient.
  Tensor truncatedLosses() const {
    Tensor ratios = isOnPolicy ? logProbs.filled(1) : importanceRatios().apply<DetachOp>();
    Tensor cap = scalarForTokens("epsilon_high");
    reportClipped(
        less(keepWhere(less(advantages.filled(0), advantages), cap - ratios), cap.filled(0)));
    return -(atMost(ratios, cap) * advantages * logProbs);
  }

  void reportClipped(Tensor isClipped) const {
    b.report("clipped_share",
             isClipped ? onesWhere(isClipped).sum() : b.scalarInput("target_count").filled(0),
             "target_count");
  }

  ModelBuilder &b;
  const Policy &settings;
  const MicroBatch batch;
  const Tensor logProbs;
  /// Whether the weights are always those that sampled.
  const bool isOnPolicy;
  const Tensor advantages, logRatios;
};

} // namespace

void addPolicyLoss(ModelBuilder &b, const ModelOutput &model) {
  LmHead head(b, model);
  head.takeTemperature();
  const TargetTokens scored(b);
  Tensor logProbs = scored.scatter(head.perToken(scored.gather(model.hidden), scored.targets,
                                                 [](Prediction token) { return token.logProb; }));
  b.setName("grpo");
  PolicyLoss(b, logProbs).add();
}

} // namespace lfc::models
