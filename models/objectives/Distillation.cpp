#include "models/objectives/LmHead.h"
#include "models/objectives/Objectives.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

/// KL(p || q), from the logs of both.
Tensor divergence(Tensor p, Tensor q) { return (p.apply<math::ExpOp>() * (p - q)).rowSum(); }

Tensor logSoftmax(Tensor logits) {
  Tensor below = logits - logits.reduce(ReduceKind::Max, 0);
  return below - below.apply<math::ExpOp>().rowSum().apply<math::LogOp>();
}

/// The generalised Jensen-Shannon divergence, or at its two ends the KL divergences.
Tensor lossOf(Prediction token, double beta) {
  Tensor ours = token.logits - token.lse, theirs = logSoftmax(token.teacherLogits);
  if (beta == 0 || beta == 1)
    return beta == 0 ? divergence(theirs, ours) : divergence(ours, theirs);
  Tensor first = theirs + std::log(beta), second = ours + std::log1p(-beta);
  Tensor larger = select(less(first, second), second, first).apply<DetachOp>();
  Tensor sum = (first - larger).apply<math::ExpOp>() + (second - larger).apply<math::ExpOp>();
  // Both divergences together have no slope in the mixture, but along the one that a softmax
  // removes.
  Tensor mixture = (larger + sum.apply<math::LogOp>()).apply<DetachOp>();
  return divergence(theirs, mixture) * beta + divergence(ours, mixture) * (1 - beta);
}

} // namespace

void addDistillationLoss(ModelBuilder &b, const ModelOutput &model, ModelBuilder &teaching,
                         const ModelOutput &teacher) {
  if (teaching.facts.vocabulary != b.facts.vocabulary)
    throw ConfigError(
        "vocab_size is {0}, but that of distill.teacher is {1}; choose a teacher with "
        "the same vocabulary",
        b.facts.vocabulary, teaching.facts.vocabulary);
  const LmHead teacherHead(teaching, teacher);
  LmHead head(b, model);
  const TargetTokens scored(b);
  head.takeTemperature();
  head.takeTeacher(teacherHead, scored.gather(b(teacher.hidden)));
  Tensor loss =
      head.perToken(scored.gather(model.hidden), scored.targets,
                    [&](Prediction token) { return lossOf(token, b.objective.distillation.beta); })
          .sum();
  b.report("loss", loss, "target_count");
  if (b.isTraining())
    MinimizeOp::create(b, loss / b.scalarInput("target_count"));
}

} // namespace lfc::models
