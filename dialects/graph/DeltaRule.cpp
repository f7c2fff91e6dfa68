// `graph.delta_rule` and its gradient.

#include "dialects/graph/DecodeState.h"
#include "dialects/graph/ReverseSweep.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// The query, key, value, decay and beta, which are the operands that have gradients.
constexpr unsigned deltaRuleInputs = 5;

template <typename Op>
ScanOperands asScan(Op op) {
  ValueRange beta = op->getOperands().slice(deltaRuleInputs - 1, 1);
  return {op.getQuery(),     op.getKey(),   op.getValue(), op.getLogDecay(), beta,
          op.getPositions(), op.getCount(), op.getChunk(), /*isDelta=*/true};
}

template <typename Op>
LogicalResult verifyDeltaRule(Op op) {
  if (op.getChunk() < 2 || !llvm::isPowerOf2_64(op.getChunk()))
    return op.emitOpError() << "needs a chunk that is a power of two from 2 on, but has "
                            << op.getChunk();
  return verifyScan(op, asScan(op));
}

/// Heads share a group as those of an attention share a KV head. The ranks of a ring keep their own
/// tokens, and the expansion passes states between them.
template <typename Op>
SmallVector<TensorMapping, 3> mapDeltaRule(ShardingRule &rule, Op op) {
  auto [value, key, lse] = rule.groupedHeads(op.getValue(), op.getKey());
  TensorMapping beta = value;
  beta.dimensions.pop_back();
  return {key, key, value, shapeOf(op.getLogDecay()).size() == 4 ? value : beta, beta};
}

TensorMapping mapPositions(const TensorMapping &value) {
  return {{value.dimensions[0], value.dimensions[1]}};
}

} // namespace

LogicalResult DeltaRuleOp::verify() {
  if (failed(verifyDeltaRule(*this)))
    return failure();
  if (!getState() && !getNextState())
    return success();
  ArrayRef<int64_t> value = shapeOf(getValue());
  Shape state = {value[0], value[2], shapeOf(getKey())[3], value[3]};
  for (Value each : {Value(getState()), Value(getNextState())})
    if (!each || shapeOf(each) != ArrayRef(state))
      return emitOpError() << "must both take and give a state of shape [" << state << "]";
  if (getPositions() || getCount())
    return emitOpError() << "can go on from a state only without positions";
  return success();
}

LogicalResult DeltaRuleGradOp::verify() { return verifyDeltaRule(*this); }

bool DeltaRuleOp::takesBf16(OpOperand &operand) { return operand.getOperandNumber() < 3; }
bool DeltaRuleOp::givesBf16(OpResult result) { return result == getOutput(); }

Cost DeltaRuleOp::getCost() { return scanCost(asScan(*this)); }
Cost DeltaRuleGradOp::getCost() { return scanGradCost(asScan(*this)); }

void DeltaRuleOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getOutput());
  if (getState())
    return sweep.refuse(*this, " where it goes on from a state");
  sweep.flush();
  auto grad = DeltaRuleGradOp::create(
      sweep.builder, getQuery().getType(), getKey().getType(), getValue().getType(),
      getLogDecay().getType(), getBeta().getType(), getQuery(), getKey(), getValue(), getLogDecay(),
      getBeta(), g, getPositions(), getCount(), getChunkAttr());
  sweep.addEach(getOperands(), grad->getResults());
}

void DeltaRuleOp::populateShardingRule(ShardingRule &rule) {
  rule.operands = mapDeltaRule(rule, *this);
  const TensorMapping value = rule.operands[2];
  rule.results = {value};
  rule.results[0].returnsTo = 2;
  if (getPositions())
    rule.operands.push_back(mapPositions(value));
  if (getState()) {
    rule.operands.push_back({{value.dimensions[0], value.dimensions[2], {}, {}}});
    rule.results.push_back(rule.operands.back());
  }
  if (getCount())
    rule.operands.emplace_back();
}

void DeltaRuleGradOp::populateShardingRule(ShardingRule &rule) {
  rule.operands = rule.results = mapDeltaRule(rule, *this);
  const TensorMapping value = rule.operands[2];
  rule.operands.push_back(value);
  if (getPositions())
    rule.operands.push_back(mapPositions(value));
  if (getCount())
    rule.operands.emplace_back();
  for (unsigned number : llvm::seq(deltaRuleInputs))
    rule.results[number].returnsTo = number;
}

DecodeKind DeltaRuleOp::getDecodeKind() {
  return getState() ? DecodeKind::None : DecodeKind::Recurrent;
}

/// Padding corrects nothing, and lets nothing decay.
SmallVector<Value> DeltaRuleOp::decode(DecodeState &state) {
  Tensor query = state.bySequence(getQuery()), key = state.bySequence(getKey());
  Tensor value = state.bySequence(getValue());
  Tensor decay = state.onlyReal(state.bySequence(getLogDecay()));
  Tensor beta = state.onlyReal(state.bySequence(getBeta()));
  Tensor old = state.recall({state.sequences, value.shape()[2], key.shape()[3], value.shape()[3]});
  auto rule = DeltaRuleOp::create(state.builder, value.getType(), old.getType(), query, key, value,
                                  decay, beta, nullptr, old, nullptr, getChunkAttr());
  Tensor output = state.byToken(rule.getOutput());
  state.keep(state.builder(rule.getNextState()));
  return {output};
}

} // namespace lfc::graph
