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

} // namespace

bool ScanOp::takesBf16(OpOperand &operand) { return operand.getOperandNumber() < 3; }
bool ScanOp::givesBf16(OpResult result) { return result == getOutput(); }

/// A token meets its own chunk, and writes and reads the state.
Cost ScanOp::getCost() {
  return {2.0 * getOutput().getType().getNumElements() *
          (getChunk() + 2 * shapeOf(getKey()).back())};
}

LogicalResult ScanOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getOutput());
  if (getState())
    return emitOpError() << "has no derivative where it goes on from a state";
  GraphBuilder &b = sweep.builder;
  sweep.flush();
  auto grad = ScanGradOp::create(b, getOperands().take_front(4).getTypes(), getQuery(), getKey(),
                                 getValue(), getLogDecay(), g, getPositions(), getChunkAttr());
  sweep.addEach(getOperands(), grad->getResults());
  return success();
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
