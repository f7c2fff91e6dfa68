// `graph.sparse_attention` and its gradient.
//
// A head's key is U latent and its value V latent, where U and V are its parts of `up`. So a score
// is (U^T query) . latent, and an output is V times a mean of latents. All heads of a query thus
// read the same rows, which are gathered once, and each query has a matmul of its own: heads by
// keys.

#include "dialects/graph/DecodeState.h"
#include "dialects/graph/Recurrence.h"
#include "dialects/graph/ReverseSweep.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// The most elements that are gathered at a time.
constexpr int64_t gatheredAtOnce = 1 << 29;

template <typename Op>
bool fitsLatent(Op op, int64_t valueSize) {
  const int64_t heads = shapeOf(op.getQuery())[2], size = shapeOf(op.getQuery())[3];
  const int64_t width = shapeOf(op.getLatent())[2];
  if (!op.getUp())
    return size > 0 && size == valueSize && width % size == 0;
  ArrayRef<int64_t> up = shapeOf(op.getUp());
  return up.size() == 2 && width > up[1] && size > width - up[1] &&
         up[0] == heads * (size - (width - up[1]) + valueSize);
}

template <typename Op>
LogicalResult verifySparseAttention(Op op, Value output) {
  ArrayRef<int64_t> q = shapeOf(op.getQuery()), latent = shapeOf(op.getLatent());
  ArrayRef<int64_t> out = shapeOf(output);
  if (q.size() != 4 || latent.size() != 3 || out.size() != 4 || q[0] != latent[0] ||
      out.drop_back() != q.drop_back() || !fitsLatent(op, out[3]))
    return op.emitOpError() << "cannot attend with " << op.getQuery().getType() << " to "
                            << op.getLatent().getType() << ", and give " << output.getType();
  if (!op.getChosen() && !(generates(op) && op.getUp()))
    return op.emitOpError()
           << "needs a list of keys, unless it has a weight and its task generates";
  if (Value chosen = op.getChosen();
      chosen && (shapeOf(chosen).size() != 3 || shapeOf(chosen).drop_back() != q.take_front(2)))
    return op.emitOpError() << "needs a list of keys for each query, but has "
                            << op.getChosen().getType();
  if (op.getSinks() && shapeOf(op.getSinks()) != q.slice(2, 1))
    return op.emitOpError() << "needs a sink for each of its " << q[2] << " heads, but has "
                            << op.getSinks().getType();
  if (!llvm::all_equal({elementOf(op.getQuery()), elementOf(op.getLatent()),
                        elementOf(op.getUp() ? op.getUp() : output), elementOf(output)}))
    return op.emitOpError() << "needs one element type for query, latent, weight and output";
  return success();
}

/// Of one of the rows that a query reads.
template <typename Op>
int64_t latentWidth(Op op) {
  return shapeOf(op.getUp() ? op.getLatent() : op.getQuery()).back();
}

/// The operands after the query and the latent that have a gradient.
template <typename Op>
SmallVector<Value, 2> weightsOf(Op op) {
  SmallVector<Value, 2> weights = {op.getUp(), op.getSinks()};
  llvm::erase(weights, Value());
  return weights;
}

/// The model's FLOPs are those of attention over formed keys and values. The rest comes on top.
template <typename Op>
Cost sparseAttentionCost(Op op, Value output) {
  const auto count =
      static_cast<double>(op.getChosen() ? shapeOf(op.getChosen())[2] : shapeOf(op.getLatent())[1]);
  const double lists = count * rowsBefore(shapeOf(op.getQuery()), 2);
  const double gathered = lists * latentWidth(op);
  const double sizes = op.getQuery().getType().getNumElements() + typeOf(output).getNumElements();
  const double seen = std::min<double>(count, shapeOf(op.getLatent())[1]);
  const double attending = seen * (2 - seen / shapeOf(op.getLatent())[1]) * sizes;
  const double projecting =
      op.getUp() ? 2 * lists / count * op.getUp().getType().getNumElements() : 0;
  return {attending + projecting, std::max(0.0, 4 * gathered * shapeOf(output)[2] - attending),
          gathered};
}

/// The forward op's operands.
template <typename Op>
SmallVector<TensorMapping, 3> mapSparseAttention(ShardingRule &rule, Op op) {
  ArrayRef<int64_t> q = shapeOf(op.getQuery());
  DimMapping batch = rule.factor(q[0]), heads = rule.factor(q[2]);
  auto [queries, keys] = rule.queriesAndKeys(q[1]);
  SmallVector<TensorMapping, 3> all = {TensorMapping{{batch, queries, heads, {}}},
                                       TensorMapping{{batch, keys, {}}}};
  if (op.getUp()) {
    DimMapping each = rule.factor(shapeOf(op.getUp())[0] / q[2], Axes());
    all.push_back({{{heads.front(), each.front()}, {}}});
  }
  if (op.getSinks())
    all.push_back({{heads}});
  if (op.getChosen())
    all.push_back({{batch, queries, {}}});
  return all;
}

/// Attention in which a latent is both key and value. Queries, means and their gradients are
/// [tokens, heads, width].
class GatheredAttention {
public:
  template <typename Op>
  GatheredAttention(GraphBuilder &b, const DeviceMesh &mesh, Op op)
      : b(b), ring(mesh), scale(op.getScale().convertToFloat()), sinks(b(op.getSinks())) {
    Tensor latent = ring.whole(b(op.getLatent())), chosen = b(op.getChosen());
    const int64_t count = chosen.shape()[2], width = latentWidth(op);
    wholeShape = Shape(latent.shape());
    none = typeOf(latent).getNumElements() / width;
    most = gatheredAtOnce / (count * width);
    // A last row of zeros stands for no key.
    table = zeroPadded(latent.reshape({none, width}), 0, none + 1);
    const int64_t entryRows = none / wholeShape[0];
    Tensor rows = b.iota(chosen.shape(), 0) * static_cast<double>(entryRows) + chosen;
    ids = select(less(chosen, chosen.filled(0)), rows.filled(none), rows)
              .reshape({rowsOf(chosen.shape()), count});
  }

  Tensor forward(Tensor queries) const {
    SmallVector<Tensor> means;
    for (auto [query, rows] : llvm::zip_equal(inChunks(queries, 0, most), inChunks(ids, 0, most))) {
      Tensor keys = rowsAt(table, rows);
      means.push_back(
          batchMatmul(probabilities(query, keys, rows).ofKeys.to(keys.element()), keys));
    }
    return concat(means, 0);
  }

  struct Gradients {
    Tensor queries, latent, sinks;
    Tensor means; ///< the forward pass's result again
  };

  Gradients backward(Tensor queries, Tensor dMeans) const {
    const Type element = table.element();
    Tensor dTable = b.constant(typeOf(table).clone(b.getF32Type()), 0);
    SmallVector<Tensor> means, dQueries, dSinks;
    for (auto [query, rows, dMean] : llvm::zip_equal(
             inChunks(queries, 0, most), inChunks(ids, 0, most), inChunks(dMeans, 0, most))) {
      Tensor keys = rowsAt(table, rows);
      auto [p, ofSinks] = probabilities(query, keys, rows);
      Tensor narrow = p.to(element);
      Tensor dp = batchMatmul(dMean, keys, {.transposeRhs = true}).widened();
      Tensor expected = (p * dp).rowSum();
      Tensor dScores = (p * (dp - expected.alongRows(p.shape()[2])) * scale).to(element);
      if (sinks)
        dSinks.push_back(-(ofSinks * expected));
      means.push_back(batchMatmul(narrow, keys));
      dQueries.push_back(batchMatmul(dScores, keys));
      Tensor dKeys = batchMatmul(narrow, dMean, {.transposeLhs = true});
      dKeys = batchMatmul(dScores, query, {.transposeLhs = true, .addend = dKeys});
      dTable = b(ScatterAddOp::create(b, dTable.getType(), dTable, rows, dKeys,
                                      b.getI64IntegerAttr(none)));
    }
    return {concat(dQueries, 0),
            ring.ownOfSum(withoutPadding(dTable, 0, none).reshape(wholeShape)).to(element),
            sinks ? concat(dSinks, 0).reduce(ReduceKind::Sum, 0) : Tensor(), concat(means, 0)};
  }

private:
  /// In f32. Without sinks, theirs is null.
  struct Probabilities {
    Tensor ofKeys, ofSinks;
  };

  Probabilities probabilities(Tensor query, Tensor keys, Tensor rows) const {
    const int64_t count = rows.shape()[1];
    Tensor scores = batchMatmul(query, keys, {.transposeRhs = true, .scale = scale}).widened();
    Tensor row = rows.broadcast(scores.shape(), {0, 2});
    scores = select(less(row, row.filled(none)), scores, scores.filled(-1e30));
    Tensor largest = scores.reduce(ReduceKind::Max, 2), sink;
    if (sinks) {
      sink = sinks.forEachRow(largest.shape());
      largest = select(less(largest, sink), sink, largest);
      sink = exponential(sink - largest);
    }
    Tensor terms = exponential(scores - largest.alongRows(count));
    Tensor total = sinks ? terms.rowSum() + sink : terms.rowSum();
    return {terms / total.alongRows(count), sinks ? sink / total : Tensor()};
  }

  GraphBuilder &b;
  RingPieces ring;
  float scale;
  Tensor sinks;
  Shape wholeShape;           ///< of the latents of whole sequences
  int64_t none = 0, most = 0; ///< the count of latents, and of the tokens of a chunk
  Tensor table, ids;          ///< [none + 1, width], and each token's rows of it
};

/// From [batch, sequence, heads, size].
Tensor byToken(Tensor x) {
  return x.reshape({rowsBefore(x.shape(), 2), x.shape()[2], x.shape()[3]});
}

/// Takes `up` into the queries and the results.
class Absorption {
public:
  Absorption(Tensor query, Tensor up, int64_t width) : rank(up.shape()[1]), width(width) {
    const int64_t heads = query.shape()[1], own = query.shape()[2] - (width - rank);
    const int64_t each = up.shape()[0] / heads;
    auto ups = up.reshape({heads, each, rank}).split(1, {own, each - own});
    keyUp = ups[0];
    valueUp = ups[1];
    auto parts = query.split(2, {own, width - rank});
    ownQueries = swapped(parts[0]);
    queries = concat({swapped(batchMatmul(ownQueries, keyUp)), parts[1]}, 2);
  }

  const Tensor &getQueries() const { return queries; }
  /// From the means of latents that those queries find.
  Tensor resultOf(Tensor means) const {
    return swapped(batchMatmul(latentPart(means), valueUp, {.transposeRhs = true}));
  }

  /// The gradients of the query, the latent, the weight and the sinks.
  SmallVector<Tensor> backward(const GatheredAttention &attention, Tensor dOutput) const {
    dOutput = swapped(dOutput);
    auto inner =
        attention.backward(queries, zeroPadded(swapped(batchMatmul(dOutput, valueUp)), 2, width));
    Tensor dProjected = latentPart(inner.queries);
    Tensor dOwn = swapped(batchMatmul(dProjected, keyUp, {.transposeRhs = true}));
    Tensor dKeyUp = batchMatmul(ownQueries, dProjected, {.transposeLhs = true});
    Tensor dValueUp = batchMatmul(dOutput, latentPart(inner.means), {.transposeLhs = true});
    return {concat({dOwn, inner.queries.split(2, {rank, width - rank})[1]}, 2), inner.latent,
            concat({dKeyUp.widened(), dValueUp.widened()}, 1), inner.sinks};
  }

private:
  /// Between [tokens, heads, size] and [heads, tokens, size].
  static Tensor swapped(Tensor x) { return x.transpose({1, 0, 2}).apply<CopyOp>(); }

  /// From [tokens, heads, width] to [heads, tokens, rank].
  Tensor latentPart(Tensor x) const { return swapped(withoutPadding(x, 2, rank)); }

  int64_t rank, width;   ///< of a latent, without and with its shared part
  Tensor keyUp, valueUp; ///< U and V: [heads, size, rank]
  Tensor ownQueries;     ///< [heads, tokens, own]
  Tensor queries;        ///< [tokens, heads, width]
};

/// Multi-query attention, whose one head of keys and values is the cache.
Tensor attendToAll(SparseAttentionOp op, Tensor latents, DecodeState &state) {
  GraphBuilder &b = state.builder;
  const int64_t width = latentWidth(op), heads = shapeOf(op)[2];
  const Absorption absorption(byToken(b(op.getQuery())), b(op.getUp()), width);
  Shape shape(shapeOf(op));
  shape.back() = width;
  Tensor queries = state.bySequence(absorption.getQueries().reshape(shape));
  Tensor keys = latents.reshape({state.sequences, state.cacheLength, 1, width});
  auto attention = AttentionOp::create(
      b, queries.getType(),
      RankedTensorType::get({state.sequences, heads, state.width}, b.getF32Type()), queries, keys,
      keys, nullptr, state.origin, nullptr, op.getSinks(),
      AttentionAttr::get(
          {.scale = op.getScaleAttr(), .wholeHeads = heads, .wholeLength = state.cacheLength}));
  return absorption.resultOf(byToken(state.byToken(attention.getOutput()))).reshape(shapeOf(op));
}

} // namespace

LogicalResult SparseAttentionOp::verify() { return verifySparseAttention(*this, getResult()); }

LogicalResult SparseAttentionGradOp::verify() {
  if (!llvm::equal(llvm::map_range(weightsOf(*this), wideType), getDOthers().getTypes()))
    return emitOpError() << "needs an f32 gradient for its weight and its sinks, if it has them";
  return verifySparseAttention(*this, getDResult());
}

bool SparseAttentionOp::takesBf16(OpOperand &operand) { return operand.get() != getSinks(); }
bool SparseAttentionOp::givesBf16(OpResult /*result*/) { return true; }

Cost SparseAttentionOp::getCost() { return sparseAttentionCost(*this, getResult()); }

Cost SparseAttentionGradOp::getCost() {
  Cost forward = sparseAttentionCost(*this, getDResult());
  return {2 * forward.flops, forward.flops + 3 * forward.recomputedFlops, 2 * forward.gathered};
}

void SparseAttentionOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  sweep.flush();
  auto grad = SparseAttentionGradOp::create(
      sweep.builder, getQuery().getType(), getLatent().getType(),
      llvm::map_to_vector(weightsOf(*this), wideType), getQuery(), getLatent(), getUp(), getSinks(),
      getChosen(), g, getScaleAttr());
  sweep.addEach(getOperands(), grad->getResults());
}

void SparseAttentionOp::populateShardingRule(ShardingRule &rule) {
  rule.operands = mapSparseAttention(rule, *this);
  rule.results = {rule.operands[0]};
}

void SparseAttentionGradOp::populateShardingRule(ShardingRule &rule) {
  rule.operands = rule.results = mapSparseAttention(rule, *this);
  rule.operands.push_back(rule.results[0]);
  rule.results.pop_back();
}

DecodeKind SparseAttentionOp::getDecodeKind() { return DecodeKind::KvCache; }

/// The cache holds only the latents.
SmallVector<Value> SparseAttentionOp::decode(DecodeState &state) {
  Tensor latents = state.cached(getLatent());
  if (!getChosen())
    return {attendToAll(*this, latents, state)};
  Tensor query = state.bySequence(getQuery()), chosen = state.bySequence(getChosen());
  Shape shape(query.shape());
  shape.back() = shapeOf(*this).back();
  return {
      state.byToken(SparseAttentionOp::create(state.builder, getType().clone(shape), query, latents,
                                              getUp(), getSinks(), chosen, getScaleAttr()))};
}

SmallVector<Value> SparseAttentionOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  GatheredAttention attention(b, mesh, *this);
  Tensor query = byToken(b(getQuery()));
  if (!getUp())
    return {attention.forward(query).reshape(shapeOf(*this))};
  const Absorption absorption(query, b(getUp()), latentWidth(*this));
  return {absorption.resultOf(attention.forward(absorption.getQueries())).reshape(shapeOf(*this))};
}

SmallVector<Value> SparseAttentionGradOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  GatheredAttention attention(b, mesh, *this);
  Tensor query = byToken(b(getQuery())), dOutput = byToken(b(getDResult()));
  SmallVector<Tensor> gradients;
  if (getUp()) {
    gradients = Absorption(query, b(getUp()), latentWidth(*this)).backward(attention, dOutput);
  } else {
    auto own = attention.backward(query, dOutput);
    gradients = {own.queries, own.latent, own.sinks};
  }
  SmallVector<Value> results;
  for (auto [gradient, result] : llvm::zip(gradients, getResults()))
    results.push_back(gradient.reshape(shapeOf(result)));
  return results;
}

} // namespace lfc::graph
