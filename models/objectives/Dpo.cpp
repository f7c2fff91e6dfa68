#include "models/objectives/LmHead.h"
#include "models/objectives/Objectives.h"
#include "models/objectives/Pairs.h"

namespace lfc::models {
namespace {

Tensor lossOf(Tensor margin, const Preference &settings) {
  if (settings.loss == "ipo") {
    Tensor error = margin + -0.5 / settings.beta;
    return error * error;
  }
  Tensor logit = (settings.margin == 0 ? margin : margin + -settings.margin) * settings.beta;
  if (settings.loss == "hinge")
    return atLeast(1 - logit, 0);
  double smoothing = settings.labelSmoothing;
  Tensor loss = logisticLoss(logit) * (1 - smoothing);
  return smoothing == 0 ? loss : loss + logisticLoss(-logit) * smoothing;
}

} // namespace

void addDpoLoss(ModelBuilder &b, const ModelOutput &model) {
  const Preference &settings = b.objective.preference;
  const LmHead head(b, model);
  const TargetTokens scored(b);
  Tensor each = scored.scatter(head.perToken(scored.gather(model.hidden), scored.targets,
                                             [](Prediction token) { return token.logProb; }));
  b.setName("dpo");
  Pairs pairs(b);
  Tensor sums = pairs.batch.sumBySequence(each);
  auto means = [&] {
    return sums / atLeast(pairs.batch.sumBySequence(onesWhere(pairs.isTarget)), 1);
  };
  Tensor margin = pairs.difference(settings.averagesTokens() ? means() : sums);
  if (settings.hasReference()) {
    if (!b.isTraining())
      b.report("margins", pairs.inGlobalBatch(margin));
    margin = margin - pairs.input("reference_margins", b.getF32Type());
  }
  Tensor losses = lossOf(margin, settings);
  if (settings.sftLoss != 0)
    losses = losses - pairs.chosen(means()) * settings.sftLoss;
  pairs.finish(losses, margin * settings.beta);
}

} // namespace lfc::models
