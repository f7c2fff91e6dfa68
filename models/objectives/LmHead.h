#pragma once

#include "models/ModelBuilder.h"

namespace lfc::models {

/// One token's, as a loss sees it. All but the logits are scalars.
struct Prediction {
  Tensor logits, lse, target, logProb;
  Tensor teacherLogits; ///< null without a teacher
};

/// The language-modelling head, with its weights.
class LmHead {
public:
  LmHead(ModelBuilder &b, const ModelOutput &model) : b(b), scale(model.head.scale) {
    const Head &head = model.head;
    b.setName(head.name);
    Axis vocabulary{"vocabulary", b.facts.vocabulary},
        hidden{"hidden", model.hidden.shape().back()};
    std::string name = head.name + ".weight";
    weight = head.tied ? b.tiedWeight(model.embedding, name)
                       : b.weight(name, {vocabulary, hidden}, {.stddev = head.stddev});
    if (head.bias)
      bias = b.weight(head.name + ".bias", vocabulary, {});
    if (head.unitRows || head.softcap > 0)
      settings = graph::HeadAttr::get(b.getContext(), head.unitRows,
                                      head.softcap > 0 ? b.getF32FloatAttr(head.softcap) : nullptr);
  }

  /// From here on, a loss sees logits over the run's temperature.
  void takeTemperature() {
    Tensor temperature = b.scalarInput("temperature");
    inverseTemperature = temperature.filled(1) / temperature;
  }

  /// From here on, a loss also sees the logits that `other` makes of `hidden`.
  void takeTeacher(const LmHead &other, Tensor hidden) {
    teacher = {b(hidden) * other.scale, other.weight};
    if (other.bias)
      teacher.push_back(other.bias);
    teacherSettings = other.settings;
  }

  /// What `loss` makes of each token's prediction, or 0 where its target is negative.
  Tensor perToken(Tensor hidden, Tensor targets,
                  llvm::function_ref<Tensor(Prediction)> loss) const {
    auto head =
        graph::LossHeadOp::create(b, typeOf(targets).clone(b.getF32Type()), hidden * scale, weight,
                                  targets, bias, mlir::ValueRange(), inverseTemperature, teacher,
                                  weight.shape()[0], settings, teacherSettings);
    graph::GraphBuilder body(b.getContext());
    body.setLoc(b.getLoc());
    body.createBlock(&head.getBody());
    auto arguments = llvm::map_to_vector(
        graph::lossArgumentTypes(b.getContext(), weight.shape()[0], !teacher.empty()),
        [&](mlir::Type type) { return body(head.getBody().addArgument(type, b.getLoc())); });
    graph::YieldOp::create(body, loss({arguments[0], arguments[1], arguments[2], arguments[3],
                                       teacher.empty() ? Tensor() : arguments[4]}));
    return b(head);
  }

  Tensor logits(Tensor hidden) const {
    graph::Shape shape(hidden.shape());
    shape.back() = weight.shape()[0];
    return b(graph::LogitsOp::create(b, typeOf(hidden).clone(shape), hidden * scale, weight, bias,
                                     mlir::ValueRange(), settings));
  }

private:
  ModelBuilder &b;
  double scale;
  Tensor weight, bias, inverseTemperature;
  llvm::SmallVector<mlir::Value, 3> teacher;
  graph::HeadAttr settings, teacherSettings;
};

/// The tokens that the loss head works on: where it can, only those that have a target.
class TargetTokens {
public:
  explicit TargetTokens(ModelBuilder &b) : b(b) {
    if (!b.batch.gathersTargets) {
      targets = b.tokenInput("targets");
      return;
    }
    graph::MicroBatch batch = b.microBatch();
    graph::Shape shape = {b.batch.batchSize, b.batch.length};
    graph::ExtentAttr counted = batch.extent("targets", shape[1]);
    targets = batch.sequenceInput("counted_targets", shape, b.getI32Type(), counted);
    tokens = batch.sequenceInput("target_tokens", shape, b.getI32Type(), counted);
    indices = batch.tokenInput("token_targets");
  }

  /// From [batch, sequence, width] for each token, and back to [batch, sequence].
  Tensor gather(Tensor x) const {
    return tokens ? b(graph::MoveRowsOp::create(b, x.getType(), x, tokens, indices)) : x;
  }
  Tensor scatter(Tensor values) const {
    if (!tokens)
      return values;
    Tensor column = values.reshape({values.shape()[0], values.shape()[1], 1});
    return b(graph::MoveRowsOp::create(b, column.getType(), column, indices, tokens))
        .reshape(values.shape());
  }

  Tensor targets;

private:
  ModelBuilder &b;
  Tensor tokens, indices;
};

} // namespace lfc::models
