#include "models/blocks/Heads.h"

#include "models/blocks/Preference.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

/// Along a new first dimension.
Tensor stack(Tensor first, Tensor second) {
  Shape shape = {1};
  llvm::append_range(shape, first.shape());
  return concat({first.reshape(shape), second.reshape(shape)}, 0);
}

struct LanguageHead {
  Tensor weight, bias;
  HeadAttr settings;
  double scale = 1;

  Tensor logProbabilities(Tensor hidden, Tensor targets) const {
    GraphBuilder &b = weight.getBuilder();
    return b(LossHeadOp::create(b, typeOf(targets).clone(b.getF32Type()), hidden * scale, weight,
                                targets, bias, ValueRange(), weight.shape()[0], settings));
  }

  Tensor logits(Tensor hidden) const {
    GraphBuilder &b = weight.getBuilder();
    Shape shape(hidden.shape());
    shape.back() = weight.shape()[0];
    return b(LogitsOp::create(b, typeOf(hidden).clone(shape), hidden * scale, weight, bias,
                              ValueRange(), settings));
  }
};

/// The tokens that the loss head works on: where it can, only those that have a target.
class Scored {
public:
  explicit Scored(ModelBuilder &b) : b(b) {
    if (!b.getBatch().gathersTargets) {
      targets = b.tokenInput("targets");
      return;
    }
    MicroBatch batch = b.microBatch();
    Shape shape = {b.getBatch().rows, b.getBatch().length};
    ExtentAttr counted = batch.extent("targets", shape[1]);
    targets = batch.sequenceInput("counted_targets", shape, b.getI32Type(), counted);
    tokens = batch.sequenceInput("target_tokens", shape, b.getI32Type(), counted);
    places = batch.tokenInput("token_targets");
  }

  /// From [rows, length, width] for each token, and back to [rows, length].
  Tensor take(Tensor x) const {
    return tokens ? b(MoveRowsOp::create(b, x.getType(), x, tokens, places)) : x;
  }
  Tensor putBack(Tensor values) const {
    if (!tokens)
      return values;
    Tensor column = values.reshape({values.shape()[0], values.shape()[1], 1});
    return b(MoveRowsOp::create(b, column.getType(), column, places, tokens))
        .reshape(values.shape());
  }

  Tensor targets;

private:
  ModelBuilder &b;
  Tensor tokens, places;
};

void addTokenLoss(ModelBuilder &b, const LanguageHead &head, Tensor hidden, Tensor ahead) {
  Scored scored(b);
  Tensor targets = scored.targets;
  hidden = scored.take(hidden);
  if (ahead) { // in one sweep, so that the head has one gradient
    hidden = stack(hidden, ahead);
    targets = stack(targets, b.tokenInput("next_targets"));
  }
  auto depths = head.logProbabilities(hidden, targets).splitEvenly(0, ahead ? 2 : 1);
  Tensor loss = -depths[0].sum();
  b.report("loss", loss, "target_count");
  if (b.isTraining())
    MinimizeOp::create(b, loss / b.scalarInput("target_count"));
  if (ahead) {
    Tensor rowMeans = (depths[1] * (-1.0 / (b.getBatch().length - 1))).sum();
    b.reportOverRows("mtp_loss", rowMeans);
    b.minimizeOverRows(rowMeans, b.getBalancing().mtpLoss);
  }
}

void reportScores(ModelBuilder &b, Tensor logits) {
  int64_t vocabulary = logits.shape().back();
  Tensor isTarget = equal(b.iota(logits.shape(), 2), b.tokenInput("targets").alongRows(vocabulary));
  Tensor below = logits - logits.reduce(ReduceKind::Max, 2).alongRows(vocabulary);
  Tensor picked = keepWhere(isTarget, below).rowSum();
  b.report("shortfalls", -picked);
  b.report("log_probabilities", picked - below.apply<math::ExpOp>().rowSum().apply<math::LogOp>());
}

void reportLogits(ModelBuilder &b, const LanguageHead &head, Tensor hidden) {
  if (b.getMode() == ModelBuilder::Mode::Score)
    reportScores(b, head.logits(hidden));
  Tensor last = hidden.reshape({rowsOf(hidden.shape()), hidden.shape().back()});
  if (int64_t sequences = b.getBatch().slots; sequences > 0)
    last = rowsAt(last, b.input("last_tokens", sequences, b.getI32Type()));
  b.report("logits", head.logits(last));
}

} // namespace

void addHead(ModelBuilder &b, Tensor hidden, const Embedding &embedding, const Head &own,
             Tensor ahead) {
  Task task = b.getObjective().task;
  if (task == Task::Reward) {
    Tensor values = linear(b, "score", hidden, "hidden", {"scalar", 1},
                           {.deviation = own.deviation, .exact = true});
    return addRewardLoss(b, values.reshape(hidden.shape().drop_back()));
  }
  b.setName(own.name);
  Axis vocabulary{"vocabulary", embedding.table.shape()[0]}, width{"hidden", hidden.shape().back()};
  std::string weight = own.name + ".weight";
  LanguageHead head{
      .weight = own.tied ? b.tiedWeight(embedding.table, weight)
                         : b.weight(weight, {vocabulary, width}, {.deviation = own.deviation}),
      .scale = own.scale};
  if (own.bias)
    head.bias = b.weight(own.name + ".bias", vocabulary, {});
  if (own.unitRows || own.softcap > 0)
    head.settings = HeadAttr::get(b.getContext(), own.unitRows,
                                  own.softcap > 0 ? b.getF32FloatAttr(own.softcap) : nullptr);
  if (task == Task::Generate)
    return reportLogits(b, head, hidden);
  if (task != Task::Dpo)
    return addTokenLoss(b, head, hidden, ahead);
  Scored scored(b);
  addPreferenceLoss(b, scored.putBack(head.logProbabilities(scored.take(hidden), scored.targets)));
}

void noteRewardHead(Config &config, ModelFacts &facts) {
  if (config.listsEnding("architectures", "ForSequenceClassification"))
    return;
  facts.newTensors.emplace_back("score.weight");
  for (const char *part : {".weight", ".bias"})
    facts.ignoredSuffixes.push_back(facts.head + part);
}

} // namespace lfc::models
