#include "models/imported/Replay.h"
#include "models/objectives/LmHead.h"
#include "models/objectives/MultiTokenPrediction.h"
#include "models/objectives/Objectives.h"

namespace lfc::models {
namespace {

/// Beside the primitives, its trace has the ops `logits`, `lse`, `target` and `log_prob`.
class ImportedLoss : public Replay {
public:
  explicit ImportedLoss(Prediction token) : Replay(token.logits.getBuilder(), {}), token(token) {}

private:
  Tensor other(const nlohmann::json &node, llvm::ArrayRef<Tensor> /*inputs*/) override {
    const nlohmann::json &op = node.at("op");
    return op == "logits"   ? token.logits
           : op == "lse"    ? token.lse
           : op == "target" ? token.target.widened()
                            : token.logProb;
  }

  Prediction token;
};

} // namespace

void addNextTokenLoss(ModelBuilder &b, const ModelOutput &model, const nlohmann::json &trace) {
  const LmHead head(b, model);
  const TargetTokens scored(b);
  Tensor hidden = scored.gather(model.hidden), targets = scored.targets;
  if (model.mtpHidden)
    stackMtpInputs(b, model.mtpHidden, hidden, targets);
  auto ofToken = [&](Prediction token) {
    return trace.is_null() ? -token.logProb : ImportedLoss(token).run(trace.at("nodes"));
  };
  auto depths = head.perToken(hidden, targets, ofToken).splitEvenly(0, model.mtpHidden ? 2 : 1);
  Tensor loss = depths[0].sum();
  b.report("loss", loss, "target_count");
  if (b.isTraining())
    graph::MinimizeOp::create(b, loss / b.scalarInput("target_count"));
  if (model.mtpHidden)
    addMtpLoss(b, depths[1]);
}

} // namespace lfc::models
