// `graph.attention` and its gradient.

#include "dialects/graph/DecodeState.h"
#include "dialects/graph/ReverseSweep.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// An attention's other operands are whole, but that spans go with their sequences.
template <typename Op>
void mapMasks(ShardingRule &rule, Op op) {
  for (Value operand : {Value(op.getRandom()), Value(op.getOrigin()), Value(op.getSpans())})
    if (operand)
      rule.operands.push_back(rule.wholly(operand));
  if (op.getSpans())
    rule.operands.back().dimensions[0] = rule.operands[0].dimensions[0];
}

/// A sink is a key whose value is zero, so its score's gradient follows the rule of any other.
Tensor sinksGradient(GraphBuilder &b, AttentionOp op, Tensor dOutput, Tensor dLse) {
  Tensor lse = b(op.getLse()).transpose({0, 2, 1});
  Tensor slope = dLse ? dLse.transpose({0, 2, 1}) : lse.filled(0);
  if (dOutput)
    slope = slope - (dOutput.widened() * b(op.getOutput()).widened()).rowSum();
  Tensor probability = (b(op.getSinks()).forEachRow(lse.shape()) - lse).apply<math::ExpOp>();
  return (probability * slope).reduce(ReduceKind::Sum, {0, 1});
}

} // namespace

AttentionAttr::Fields AttentionAttr::getFields() const {
  return {getScale(),   getCausal(), getWindow(),  getDropout(), getWholeHeads(), getWholeLength(),
          getSoftcap(), getAlibi(),  getLongest(), getChunk(),   getGaps(),       getSharesLse()};
}

AttentionAttr AttentionAttr::get(const Fields &own) {
  return get(own.scale.getContext(), own.scale, own.causal, own.window, own.dropout, own.wholeHeads,
             own.wholeLength, own.softcap, own.alibi, own.longest, own.chunk, own.gaps,
             own.sharesLse);
}

LogicalResult verifyAttention(Operation *op, Value query, Value key, Value value, Value output,
                              Value lse, Value random, Value origin, Value spans,
                              AttentionAttr settings) {
  ArrayRef<int64_t> q = shapeOf(query), k = shapeOf(key), v = shapeOf(value);
  if (q.size() != 4 || k.size() != 4 || q[0] != k[0] || q[3] != k[3] || k[2] == 0 ||
      q[2] % k[2] != 0 || v.size() != 4 || v.drop_back() != k.drop_back() || v[3] > k[3])
    return op->emitOpError() << "cannot attend with " << query.getType() << " to " << key.getType()
                             << " and " << value.getType();
  if (shapeOf(output) != ArrayRef<int64_t>{q[0], q[1], q[2], v[3]} ||
      shapeOf(lse) != ArrayRef<int64_t>{q[0], q[2], q[1]})
    return op->emitOpError()
           << "needs an output with the query's heads and the value's size, and lse of "
           << "[batch, heads, sequence]";
  if (!llvm::all_equal({elementOf(query), elementOf(key), elementOf(value), elementOf(output)}))
    return op->emitOpError() << "needs one element type for query, key, value and output";
  if (static_cast<bool>(random) != static_cast<bool>(settings.getDropout()))
    return op->emitOpError() << "needs a random state if it has dropout, and only then";
  bool isCached = origin && shapeOf(origin) == ArrayRef<int64_t>{q[0], originWords};
  if (static_cast<bool>(origin) != (settings.getWholeLength() > 0) ||
      (origin && !isCached && shapeOf(origin) != ArrayRef(originWords)))
    return op->emitOpError() << "needs an origin of " << originWords
                             << " words if it has a whole_length, and only then";
  if (isCached ? spans || random : q[1] != k[1])
    return op->emitOpError()
           << "needs as many keys as queries, or else an origin for each sequence, "
           << "and neither spans nor dropout";
  // A rank's part of a sequence has the spans of all of it.
  if (spans && (typeOf(spans).getRank() != 3 || shapeOf(spans)[0] != q[0] ||
                shapeOf(spans)[1] < std::max(q[1], settings.getWholeLength()) ||
                (shapeOf(spans)[2] != spanWords && shapeOf(spans)[2] != longSpanWords)))
    return op->emitOpError() << "needs spans of [batch, length, 2 or 5]";
  if (settings.getGaps() && (!spans || shapeOf(spans)[2] != longSpanWords))
    return op->emitOpError() << "has gaps, so it needs spans of [batch, length, 5]";
  return success();
}

LogicalResult AttentionOp::verify() {
  if (failed(verifyAttention(*this)))
    return failure();
  if (getSinks() && shapeOf(getSinks()) != shapeOf(getQuery()).slice(2, 1))
    return emitOpError() << "needs a sink for each of its " << shapeOf(getQuery())[2]
                         << " heads, but has " << getSinks().getType();
  return success();
}

LogicalResult AttentionGradOp::verify() { return verifyAttention(*this); }

Cost attentionCost(Value query, Value key, Value output, AttentionAttr settings) {
  auto length = static_cast<double>(longestSequence(settings, shapeOf(key)[1]));
  if (settings.getChunk() > 0)
    length = std::min<double>(settings.getChunk(), length);
  double reach = settings.getWindow() > 0 ? std::min<double>(settings.getWindow(), length) : length;
  double keys = settings.getCausal() ? reach * (1 - reach / (2 * length)) : length;
  return {2 * keys * (typeOf(query).getNumElements() + typeOf(output).getNumElements())};
}

Cost AttentionOp::getCost() {
  return attentionCost(getQuery(), getKey(), getOutput(), getSettings());
}

Cost AttentionGradOp::getCost() {
  return attentionGradCost(attentionCost(getQuery(), getKey(), getOutput(), getSettings()));
}

bool AttentionOp::takesBf16(OpOperand &operand) { return operand.get() != getSinks(); }
bool AttentionOp::givesBf16(OpResult result) { return result == getOutput(); }

/// A score's gradient is its probability times d_output . (value - output) + d_lse. Kernels know
/// only the first term, so the second is a call of its own, with operands that make the first equal
/// it.
void AttentionOp::differentiate(ReverseSweep &sweep) {
  GraphBuilder &b = sweep.builder;
  auto backward = [&](Value value, Value output, Value dOutput) {
    return AttentionGradOp::create(b, getQuery().getType(), getKey().getType(), value.getType(),
                                   getQuery(), getKey(), value, output, getLse(), dOutput,
                                   getRandom(), getOrigin(), getSpans(), getSettings())
        .getResults();
  };
  sweep.flush();
  if (Tensor g = sweep.gradientOf(getOutput()))
    sweep.addEach(getOperands(), backward(getValue(), getOutput(), g));
  if (Tensor g = sweep.gradientOf(getLse())) {
    Tensor column = b.iota(shapeOf(getOutput()), 3), zeros = b(getValue()).filled(0);
    Tensor output = (-onesWhere(equal(column, column.filled(0)))).to(zeros.element());
    Tensor dOutput = g.broadcast(output.shape(), {0, 2, 1}).to(zeros.element());
    sweep.addEach(getOperands(), backward(zeros, output, dOutput).drop_back());
  }
  if (getSinks())
    sweep.add(getSinks(), [&] {
      return sinksGradient(b, *this, sweep.gradientOf(getOutput()), sweep.gradientOf(getLse()));
    });
}

void AttentionOp::populateShardingRule(ShardingRule &rule) {
  auto [query, key, lse] = rule.groupedHeads(getQuery(), getKey());
  rule.operands = {query, key, key};
  rule.results = {query, lse};
  rule.results[0].returnsTo = 0;
  mapMasks(rule, *this);
  if (getSinks())
    rule.operands.push_back({{query.dimensions[2]}});
}

void AttentionGradOp::populateShardingRule(ShardingRule &rule) {
  auto [query, key, lse] = rule.groupedHeads(getQuery(), getKey());
  rule.operands = {query, key, key, query, lse, query};
  rule.results = {query, key, key};
  for (auto [number, result] : llvm::enumerate(rule.results))
    result.returnsTo = number;
  mapMasks(rule, *this);
}

/// One that is not causal has all its keys at once.
DecodeKind AttentionOp::getDecodeKind() {
  return getSettings().getCausal() ? DecodeKind::KvCache : DecodeKind::None;
}

SmallVector<Value> AttentionOp::decode(DecodeState &state) {
  GraphBuilder &b = state.builder;
  AttentionAttr own = getSettings();
  // ALiBi and chunks go by the keys' places, which a ring does not keep.
  const int64_t ring =
      state.hasRings && !own.getAlibi() && own.getChunk() == 0 ? own.getWindow() : 0;
  auto store = [&](Value x) { return ring > 0 ? state.recent(x, ring) : state.cached(x); };
  Tensor keys = store(getKey()), values = store(getValue());
  Tensor query = state.bySequence(getQuery());
  Tensor origin = ring > 0 ? state.originAt(state.ringStarts(ring)) : state.origin;
  int64_t heads = query.shape()[2];
  // ALiBi's slopes go by a head's number among those of all ranks.
  Axes axes = own.getAlibi() ? state.mesh.rememberedAxes(*this, 2) : Axes();
  if (!axes.empty()) {
    constexpr int64_t headWord = 1;
    Tensor word = b.iota(origin.shape(), 1);
    Tensor first = state.mesh.position(b, axes) * static_cast<double>(heads);
    origin = select(equal(word, word.filled(headWord)), first.forEachRow(origin.shape()), origin);
  }
  auto cached = AttentionOp::create(
      b, typeOf(query).clone({state.sequences, state.width, heads, values.shape()[3]}),
      getLse().getType().clone({state.sequences, heads, state.width}), query, keys, values, nullptr,
      origin, nullptr, getSinks(),
      AttentionAttr::get({.scale = own.getScale(),
                          .window = own.getWindow() < keys.shape()[1] ? own.getWindow() : 0,
                          .wholeHeads = heads * state.mesh.sizeOf(axes),
                          .wholeLength = keys.shape()[1],
                          .softcap = own.getSoftcap(),
                          .alibi = own.getAlibi(),
                          .chunk = own.getChunk()}));
  Tensor output = state.byToken(cached.getOutput()), lse = b(cached.getLse());
  if (!getLse().use_empty())
    lse = state.byToken(lse.transpose({0, 2, 1})).transpose({0, 2, 1});
  return {output, lse};
}

} // namespace lfc::graph
