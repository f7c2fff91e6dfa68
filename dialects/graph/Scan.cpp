// `graph.scan` and its gradient.

#include "dialects/graph/DecodeState.h"
#include "dialects/graph/ReverseSweep.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// Heads share a group as those of an attention share a KV head. A rank has whole sequences.
std::array<TensorMapping, 4> mapScan(ShardingRule &rule, Value key, Value value) {
  auto [ofHeads, ofGroups, lse] = rule.groupedHeads(value, key);
  rule.factors[ofHeads.dimensions[1].front()].fixed = Axes();
  TensorMapping decay = ofHeads;
  decay.dimensions.pop_back();
  return {ofGroups, ofHeads, decay, TensorMapping{{ofHeads.dimensions[0], {}}}};
}

template <typename Op>
LogicalResult verifyScan(Op op) {
  ShapedType key = op.getKey().getType(), value = op.getValue().getType();
  if (op.getQuery().getType() != key || key.getRank() != 4 || value.getRank() != 4 ||
      key.getElementType() != value.getElementType() ||
      key.getShape().take_front(2) != value.getShape().take_front(2) || key.getDimSize(2) == 0 ||
      value.getDimSize(2) % key.getDimSize(2) != 0)
    return op.emitOpError() << "needs a query and a key for each token and group of heads of "
                            << value << ", but has " << op.getQuery().getType() << " and " << key;
  if (shapeOf(op.getLogDecay()) != value.getShape().drop_back())
    return op.emitOpError() << "needs a decay for each token and head of " << value << ", but has "
                            << op.getLogDecay().getType();
  if (op.getChunk() == 0)
    return op.emitOpError() << "needs a chunk of one token or more";
  return verifyPositions(op, op.getPositions(), op.getValue());
}

} // namespace

LogicalResult ScanOp::verify() {
  if (failed(verifyScan(*this)))
    return failure();
  if (!getState() && !getNextState())
    return success();
  ArrayRef<int64_t> value = shapeOf(getValue());
  Shape state = {value[0], value[2], value[3], shapeOf(getKey())[3]};
  for (Value each : {Value(getState()), Value(getNextState())})
    if (!each || shapeOf(each) != ArrayRef(state))
      return emitOpError() << "must both take and give a state of shape [" << state << "]";
  if (getPositions() || getChunk() < value[1])
    return emitOpError() << "can go on from a state only in one chunk, without positions";
  return success();
}

LogicalResult ScanGradOp::verify() { return verifyScan(*this); }

bool ScanOp::takesBf16(OpOperand &operand) { return operand.getOperandNumber() < 3; }
bool ScanOp::givesBf16(OpResult result) { return result == getOutput(); }

/// A token meets its own chunk, and writes and reads the state.
Cost ScanOp::getCost() {
  return {2.0 * getOutput().getType().getNumElements() *
          (getChunk() + 2 * shapeOf(getKey()).back())};
}

void ScanOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getOutput());
  if (getState())
    return sweep.refuse(*this, " where it goes on from a state");
  GraphBuilder &b = sweep.builder;
  sweep.flush();
  auto grad = ScanGradOp::create(b, getOperands().take_front(4).getTypes(), getQuery(), getKey(),
                                 getValue(), getLogDecay(), g, getPositions(), getChunkAttr());
  sweep.addEach(getOperands(), grad->getResults());
}

void ScanOp::populateShardingRule(ShardingRule &rule) {
  auto [key, value, decay, positions] = mapScan(rule, getKey(), getValue());
  rule.operands = {key, key, value, decay};
  rule.results = {value};
  rule.results[0].returnsTo = 2;
  if (getPositions())
    rule.operands.push_back(positions);
  if (getState()) {
    rule.operands.push_back({{value.dimensions[0], value.dimensions[2], {}, {}}});
    rule.results.push_back(rule.operands.back());
  }
}

void ScanGradOp::populateShardingRule(ShardingRule &rule) {
  auto [key, value, decay, positions] = mapScan(rule, getKey(), getValue());
  rule.operands = {key, key, value, decay, value, positions};
  rule.operands.truncate(getNumOperands());
  rule.results = {key, key, value, decay};
  for (auto [number, result] : llvm::enumerate(rule.results))
    result.returnsTo = number;
}

DecodeKind ScanOp::getDecodeKind() { return getState() ? DecodeKind::None : DecodeKind::Recurrent; }

/// Padding adds nothing, and lets nothing decay.
SmallVector<Value> ScanOp::decode(DecodeState &state) {
  Tensor value = state.onlyReal(state.bySequence(getValue()));
  Tensor decay = state.onlyReal(state.bySequence(getLogDecay()));
  Tensor old =
      state.recall({state.sequences, value.shape()[2], value.shape()[3], shapeOf(getKey())[3]});
  Tensor query = state.bySequence(getQuery()), key = state.bySequence(getKey());
  auto scan = ScanOp::create(state.builder, value.getType(), old.getType(), query, key, value,
                             decay, nullptr, old, state.width);
  Tensor output = state.byToken(scan.getOutput());
  state.keep(state.builder(scan.getNextState()));
  return {output};
}

} // namespace lfc::graph
