#include "codegen/gpu/attention/AttentionProblem.h"

#include "codegen/gpu/attention/NamedSettings.h"
#include "dialects/exec/Exec.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

/// Calls `body` with the command as the op that it is.
auto asAttention(Operation *command, auto body) {
  auto forward = dyn_cast<exec::AttentionOp>(command);
  return forward ? body(forward) : body(cast<exec::AttentionGradOp>(command));
}

} // namespace

SmallVector<MemRefType> AttentionProblem::operands() const {
  Builder types(q.getContext());
  Type word = types.getI32Type();
  SmallVector<MemRefType> all = {q, k, v};
  if (dropout != 0)
    all.push_back(MemRefType::get({graph::randomStateWords}, word));
  if (isBlock())
    all.push_back(MemRefType::get({cached ? batch() : 1, graph::originWords}, word));
  if (spanWords != 0)
    all.push_back(MemRefType::get({batch(), length(), spanWords}, word));
  all.append({out, MemRefType::get({batch(), heads(), queries()}, types.getF32Type())});
  return all;
}

SmallVector<MemRefType> AttentionGradProblem::operands() const {
  SmallVector<MemRefType> all = forward.operands();
  all.append({dOut, dq, dk, dv});
  return all;
}

AttentionProblem attentionProblemOf(Operation *command) {
  return asAttention(command, [](auto op) {
    graph::AttentionAttr settings = op.getSettings();
    FloatAttr dropout = settings.getDropout();
    return AttentionProblem{.q = op.getQuery().getType(),
                            .k = op.getKey().getType(),
                            .v = op.getValue().getType(),
                            .out = op.getOutput().getType(),
                            .scale = settings.getScale().getValue().convertToFloat(),
                            .mask = maskFunctionOf(settings),
                            .score = scoreFunctionOf(settings, graph::shapeOf(op.getQuery())[2]),
                            .dropout = dropout ? dropout.getValue().convertToFloat() : 0,
                            .wholeHeads = settings.getWholeHeads(),
                            .wholeLength = settings.getWholeLength(),
                            .cached = op.getOrigin() && op.getOrigin().getType().getRank() == 2,
                            .spanWords = op.getSpans() ? graph::shapeOf(op.getSpans()).back() : 0,
                            .longest = settings.getLongest(),
                            .hasGaps = settings.getGaps()};
  });
}

AttentionGradProblem attentionGradProblemOf(Operation *command) {
  auto op = cast<exec::AttentionGradOp>(command);
  return {attentionProblemOf(op), op.getDOutput().getType(), op.getDQuery().getType(),
          op.getDKey().getType(), op.getDValue().getType()};
}

SmallVector<Value> attentionOperandsOf(Operation *command) {
  SmallVector<Value> views = asAttention(command, [](auto op) {
    return SmallVector<Value>{op.getQuery(),  op.getKey(),   op.getValue(),  op.getRandom(),
                              op.getOrigin(), op.getSpans(), op.getOutput(), op.getLse()};
  });
  if (auto grad = dyn_cast<exec::AttentionGradOp>(command))
    views.append({grad.getDOutput(), grad.getDQuery(), grad.getDKey(), grad.getDValue()});
  return views;
}

} // namespace lfc::codegen
