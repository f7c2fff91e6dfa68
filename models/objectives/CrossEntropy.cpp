#include "models/objectives/LmHead.h"
#include "models/objectives/MultiTokenPrediction.h"
#include "models/objectives/Objectives.h"

namespace lfc::models {

void addCrossEntropy(ModelBuilder &b, const ModelOutput &model) {
  const LmHead head(b, model);
  const TargetTokens scored(b);
  Tensor hidden = scored.gather(model.hidden), targets = scored.targets;
  if (model.mtpHidden)
    stackMtpInputs(b, model.mtpHidden, hidden, targets);
  auto depths = head.perToken(hidden, targets, [](Prediction token) { return -token.logProb; })
                    .splitEvenly(0, model.mtpHidden ? 2 : 1);
  Tensor loss = depths[0].sum();
  b.report("loss", loss, "target_count");
  if (b.isTraining())
    graph::MinimizeOp::create(b, loss / b.scalarInput("target_count"));
  if (model.mtpHidden)
    addMtpLoss(b, depths[1]);
}

} // namespace lfc::models
