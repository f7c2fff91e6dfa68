// `graph.compress` and its gradient. Both only gather: a run its tokens, and a token its runs.

#include "dialects/graph/DecodeState.h"
#include "dialects/graph/Recurrence.h"
#include "dialects/graph/ReverseSweep.h"
#include "dialects/graph/Runs.h"

using namespace mlir;

namespace lfc::graph {
namespace {

template <typename Op>
LogicalResult verifyCompress(Op op, Value output) {
  ArrayRef<int64_t> values = shapeOf(op.getValues()), pooled = shapeOf(output);
  if (values.size() != 3 || pooled.size() != 3 || values.drop_back() != pooled.drop_back() ||
      pooled[2] == 0 || values[2] % pooled[2] != 0)
    return op.emitOpError() << "cannot pool " << op.getValues().getType() << " into "
                            << output.getType();
  if (op.getStride() < 2)
    return op.emitOpError() << "needs a stride of at least 2, but has " << op.getStride();
  return verifyPositions(op, op.getPositions(), op.getValues());
}

/// A rank has whole sequences, or its pieces of a ring. The tokens, then the positions.
std::array<TensorMapping, 2> mapCompress(ShardingRule &rule, Value values) {
  DimMapping batch = rule.factor(shapeOf(values)[0]);
  DimMapping sequence = rule.factor(shapeOf(values)[1], rule.mesh.ring());
  return {{{{batch, sequence, {}}}, {{batch, sequence}}}};
}

class Pooling {
public:
  /// `places`, like `positions`, are [batch, length]: each token's index in the values and logits.
  Pooling(Tensor values, Tensor logits, Tensor positions, Tensor places, int64_t stride,
          int64_t size)
      : b(values.getBuilder()), runs(positions, stride), parts(values.shape()[2] / size),
        size(size) {
    const int64_t window = parts * stride;
    Tensor reach = runs.atEnds(positions).alongRows(window), index = b.iota(reach.shape(), 2);
    Tensor distance = static_cast<double>(window - 1) - index;
    Tensor token = runs.atEnds(places).alongRows(window) - atMost(distance, reach);
    Tensor rows = token * static_cast<double>(parts) + quotient(index, stride);
    auto gathered = [&](Tensor x) {
      return rowsInEntry(x.reshape({x.shape()[0], x.shape()[1] * parts, size}), rows);
    };
    Tensor own = gathered(logits);
    own = select(less(reach, distance).alongRows(size), own.filled(-1e30), own);
    Tensor largest = own.reduce(ReduceKind::Max, 2);
    Tensor terms = exponential(own - largest.broadcast(own.shape(), {0, 1, 3}));
    Tensor total = terms.reduce(ReduceKind::Sum, 2);
    means = (terms * gathered(values)).reduce(ReduceKind::Sum, 2) / total;
    logSums = largest + total.apply<math::LogOp>();
  }

  Tensor forward() const {
    Tensor block = quotient(b.iota(runs.isEnd.shape(), 1), runs.stride);
    return keepWhere(runs.isEnd.alongRows(size), rowsInEntry(means, block));
  }

  /// The gradients of the values and the logits, where each token's place is its index.
  std::array<Tensor, 2> backward(Tensor values, Tensor logits, Tensor positions,
                                 Tensor dResult) const {
    const auto stride = static_cast<double>(runs.stride);
    Tensor position = positions.alongRows(parts);
    Tensor ahead = (static_cast<double>(parts) - b.iota(position.shape(), 2)) * stride + -1 -
                   remainder(position, runs.stride);
    Tensor end = b.iota(position.shape(), 1) + ahead;
    end = atMost(end, end.filled(positions.shape()[1] - 1));
    // The run is whole if its sample goes on that far.
    Tensor found = rowsInEntry(positions.widened(), end).reshape(end.shape());
    Tensor isPooled = equal(found, (position + ahead).widened()).alongRows(size);
    Tensor block = quotient(end, runs.stride);
    auto parted = [&](Tensor x) { return x.reshape(isPooled.shape()); };
    Tensor dValues =
        exponential(parted(logits) - rowsInEntry(logSums, block)) * rowsInEntry(dResult, end);
    Tensor dLogits = dValues * (parted(values) - rowsInEntry(means, block));
    return {keepWhere(isPooled, dValues).reshape(values.shape()),
            keepWhere(isPooled, dLogits).reshape(values.shape())};
  }

private:
  GraphBuilder &b;
  Runs runs;
  int64_t parts, size;
  Tensor means, logSums; ///< [batch, blocks, size]
};

} // namespace

LogicalResult CompressOp::verify() { return verifyCompress(*this, getResult()); }
LogicalResult CompressGradOp::verify() { return verifyCompress(*this, getDResult()); }

void CompressOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  Type type = getValues().getType();
  auto grad = CompressGradOp::create(sweep.builder, type, type, getValues(), getLogits(), g,
                                     getPositions(), getStride());
  sweep.addEach(getOperands(), grad->getResults());
}

void CompressOp::populateShardingRule(ShardingRule &rule) {
  auto [tokens, positions] = mapCompress(rule, getValues());
  rule.operands = {tokens, tokens, positions};
  rule.results = {tokens};
  rule.results[0].returnsTo = 0;
}

void CompressGradOp::populateShardingRule(ShardingRule &rule) {
  auto [tokens, positions] = mapCompress(rule, getValues());
  rule.operands = {tokens, tokens, tokens, positions};
  rule.results = {tokens, tokens};
  rule.results[0].returnsTo = 0;
  rule.results[1].returnsTo = 1;
}

DecodeKind CompressOp::getDecodeKind() { return DecodeKind::KvCache; }

/// All values and logits are kept, so that a sequence can be wound back to any token.
SmallVector<Value> CompressOp::decode(DecodeState &state) {
  Tensor values = state.cached(getValues()), logits = state.cached(getLogits());
  Tensor positions = state.positions();
  positions = keepWhere(less(positions, positions.filled(state.cacheLength)), positions);
  Pooling pooling(values, logits, positions, positions, getStride(), shapeOf(*this)[2]);
  return {state.byToken(pooling.forward())};
}

SmallVector<Value> CompressOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  RingPieces ring(mesh);
  Tensor values = ring.whole(b(getValues())), logits = ring.whole(b(getLogits()));
  Tensor positions = ring.whole(b(getPositions()));
  Pooling pooling(values, logits, positions, b.iota(positions.shape(), 1), getStride(),
                  shapeOf(*this)[2]);
  return {ring.own(pooling.forward())};
}

SmallVector<Value> CompressGradOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  RingPieces ring(mesh);
  Tensor values = ring.whole(b(getValues())), logits = ring.whole(b(getLogits()));
  Tensor positions = ring.whole(b(getPositions())), dResult = ring.whole(b(getDResult()));
  Pooling pooling(values, logits, positions, b.iota(positions.shape(), 1), getStride(),
                  dResult.shape()[2]);
  auto [dValues, dLogits] = pooling.backward(values, logits, positions, dResult);
  return {ring.own(dValues), ring.own(dLogits)};
}

} // namespace lfc::graph
