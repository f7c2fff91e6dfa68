// `graph.scan` and its gradient.

#include "dialects/graph/DecodeState.h"
#include "dialects/graph/ReverseSweep.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// Heads share a group as those of an attention share a KV head. The ranks of a ring keep their own
/// tokens, and the expansion passes states between them.
std::array<TensorMapping, 4> mapScan(ShardingRule &rule, Value key, Value value) {
  auto [ofHeads, ofGroups, lse] = rule.groupedHeads(value, key);
  TensorMapping decay = ofHeads;
  decay.dimensions.pop_back();
  return {ofGroups, ofHeads, decay, TensorMapping{{ofHeads.dimensions[0], ofHeads.dimensions[1]}}};
}

} // namespace

LogicalResult verifyScan(Operation *op, const ScanOperands &scan) {
  ShapedType query = typeOf(scan.query), key = typeOf(scan.key), value = typeOf(scan.value);
  if (query.getShape() != key.getShape() || key.getRank() != 4 || value.getRank() != 4 ||
      query.getElementType() != key.getElementType() ||
      key.getElementType() != value.getElementType() ||
      key.getShape().take_front(2) != value.getShape().take_front(2) || key.getDimSize(2) == 0 ||
      value.getDimSize(2) % key.getDimSize(2) != 0)
    return op->emitOpError() << "needs a query and a key for each token and group of heads of "
                             << value << ", but has " << query << " and " << key;
  auto isForEachHead = [&](Value x) {
    return shapeOf(x) == value.getShape().drop_back() && elementOf(x).isF32();
  };
  Shape channels(value.getShape());
  channels.back() = key.getDimSize(3);
  if (!isForEachHead(scan.logDecay) &&
      (!scan.isDelta || shapeOf(scan.logDecay) != ArrayRef(channels) ||
       !elementOf(scan.logDecay).isF32()))
    return op->emitOpError() << "needs a decay for each token and head of " << value
                             << (scan.isDelta ? ", or for each channel of its key too" : "")
                             << ", but has " << scan.logDecay.getType();
  if (scan.isDelta && (scan.scales.size() != 1 || !isForEachHead(scan.scales.front())))
    return op->emitOpError() << "needs a beta for each token and head of " << value;
  if (!scan.isDelta && !scan.scales.empty() &&
      (scan.scales.size() != 2 || !llvm::all_of(scan.scales, isForEachHead)))
    return op->emitOpError() << "needs no scales, or a step and a skip for each token and head of "
                             << value;
  if (scan.count && (!shapeOf(scan.count).empty() || value.getDimSize(0) != 1))
    return op->emitOpError() << "can take a count only as a scalar, and for one sequence";
  if (scan.chunk == 0)
    return op->emitOpError() << "needs a chunk of one token or more";
  return verifyPositions(op, scan.positions, scan.value);
}

LogicalResult verifyLikeOperands(Operation *op, ValueRange operands, ValueRange results) {
  if (!llvm::equal(operands, results, [](Value operand, Value result) {
        return shapeOf(operand) == shapeOf(result) && elementOf(operand) == elementOf(result);
      }))
    return op->emitOpError() << "needs outputs or gradients like " << operands.getTypes()
                             << ", but has " << results.getTypes();
  return success();
}

/// A token meets its own chunk, and writes and reads the state. In a delta rule its key does both
/// as well as its query.
Cost scanCost(const ScanOperands &scan) {
  const int64_t keySize = shapeOf(scan.key).back(), valueSize = shapeOf(scan.value).back();
  const int64_t each = scan.isDelta ? scan.chunk * (keySize + valueSize) + 3 * keySize * valueSize
                                    : valueSize * (scan.chunk + 2 * keySize);
  return {2.0 * rowsOf(shapeOf(scan.value)) * each};
}

/// The states are computed again, and a delta rule's updates.
Cost scanGradCost(const ScanOperands &scan) {
  const double forward = scanCost(scan).flops;
  return {2 * forward, scan.isDelta
                           ? forward
                           : 2.0 * typeOf(scan.value).getNumElements() * shapeOf(scan.key).back()};
}

LogicalResult ScanOp::verify() {
  if (failed(verifyScan(*this, ScanOperands::of(*this))))
    return failure();
  if (!getState() && !getNextState())
    return success();
  ArrayRef<int64_t> value = shapeOf(getValue());
  Shape state = {value[0], value[2], value[3], shapeOf(getKey())[3]};
  for (Value each : {Value(getState()), Value(getNextState())})
    if (!each || shapeOf(each) != ArrayRef(state))
      return emitOpError() << "must both take and give a state of shape [" << state << "]";
  if (getPositions() || getCount() || getChunk() < value[1])
    return emitOpError() << "can go on from a state only in one chunk, without positions";
  return success();
}

LogicalResult ScanGradOp::verify() {
  return success(succeeded(verifyScan(*this, ScanOperands::of(*this))) &&
                 succeeded(verifyLikeOperands(*this, getScales(), getDScales())));
}

bool ScanOp::takesBf16(OpOperand &operand) { return operand.getOperandNumber() < 3; }
bool ScanOp::givesBf16(OpResult result) { return result == getOutput(); }

Cost ScanOp::getCost() { return scanCost(ScanOperands::of(*this)); }
Cost ScanGradOp::getCost() { return scanGradCost(ScanOperands::of(*this)); }

void ScanOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getOutput());
  if (getState())
    return sweep.refuse(*this, " where it goes on from a state");
  GraphBuilder &b = sweep.builder;
  sweep.flush();
  auto grad = ScanGradOp::create(b, getOperands().take_front(4 + getScales().size()).getTypes(),
                                 getQuery(), getKey(), getValue(), getLogDecay(), g, getScales(),
                                 getPositions(), getCount(), getChunkAttr());
  sweep.addEach(getOperands(), grad->getResults());
}

void ScanOp::populateShardingRule(ShardingRule &rule) {
  auto [key, value, decay, positions] = mapScan(rule, getKey(), getValue());
  rule.operands = {key, key, value, decay};
  rule.operands.append(getScales().size(), decay);
  rule.results = {value};
  rule.results[0].returnsTo = 2;
  if (getPositions())
    rule.operands.push_back(positions);
  if (getState()) {
    rule.operands.push_back({{value.dimensions[0], value.dimensions[2], {}, {}}});
    rule.results.push_back(rule.operands.back());
  }
  if (getCount())
    rule.operands.emplace_back();
}

void ScanGradOp::populateShardingRule(ShardingRule &rule) {
  auto [key, value, decay, positions] = mapScan(rule, getKey(), getValue());
  rule.operands = {key, key, value, decay, value};
  rule.operands.append(getScales().size(), decay);
  if (getPositions())
    rule.operands.push_back(positions);
  if (getCount())
    rule.operands.emplace_back();
  rule.results = {key, key, value, decay};
  rule.results.append(getScales().size(), decay);
  // Scales go where the decay does. A skip is a repeated weight, whose own tokens are not cut.
  for (auto [number, result] : llvm::enumerate(rule.results))
    result.returnsTo = std::min<size_t>(number, 3);
}

DecodeKind ScanOp::getDecodeKind() { return getState() ? DecodeKind::None : DecodeKind::Recurrent; }

/// Padding adds nothing, and lets nothing decay.
SmallVector<Value> ScanOp::decode(DecodeState &state) {
  Tensor value = state.onlyReal(state.bySequence(getValue()));
  Tensor decay = state.onlyReal(state.bySequence(getLogDecay()));
  auto scales = llvm::map_to_vector(
      getScales(), [&](Value scale) -> Value { return state.onlyReal(state.bySequence(scale)); });
  Tensor old =
      state.recall({state.sequences, value.shape()[2], value.shape()[3], shapeOf(getKey())[3]});
  Tensor query = state.bySequence(getQuery()), key = state.bySequence(getKey());
  auto scan = ScanOp::create(state.builder, value.getType(), old.getType(), query, key, value,
                             decay, scales, nullptr, old, nullptr, state.width);
  Tensor output = state.byToken(scan.getOutput());
  state.keep(state.builder(scan.getNextState()));
  return {output};
}

} // namespace lfc::graph
