// `graph.sparse_attention` and its gradient.
//
// A head's key is U latent and its value V latent, where U and V are its parts of `up`. So a score
// is (U^T query) . latent, and an output is V times a mean of latents. All heads of a query thus
// read the same rows, which are gathered once, and each query has a matmul of its own: heads by
// keys.

#include "dialects/graph/DecodeState.h"
#include "dialects/graph/ReverseSweep.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// The most elements that are gathered at a time.
constexpr int64_t gatheredAtOnce = 1 << 29;

template <typename Op>
LogicalResult verifySparseAttention(Op op, Value output) {
  ArrayRef<int64_t> q = shapeOf(op.getQuery()), latent = shapeOf(op.getLatent());
  ArrayRef<int64_t> up = shapeOf(op.getUp()), chosen = shapeOf(op.getChosen());
  ArrayRef<int64_t> out = shapeOf(output);
  if (q.size() != 4 || latent.size() != 3 || up.size() != 2 || out.size() != 4 ||
      q[0] != latent[0] || out.drop_back() != q.drop_back() || latent[2] <= up[1] ||
      q[3] <= latent[2] - up[1] || up[0] != q[2] * (q[3] - (latent[2] - up[1]) + out[3]))
    return op.emitOpError() << "cannot attend with " << op.getQuery().getType() << " to "
                            << op.getLatent().getType() << " through " << op.getUp().getType()
                            << ", and give " << output.getType();
  if (chosen.size() != 3 || chosen.drop_back() != q.take_front(2))
    return op.emitOpError() << "needs a list of keys for each query, but has "
                            << op.getChosen().getType();
  if (!llvm::all_equal({elementOf(op.getQuery()), elementOf(op.getLatent()), elementOf(op.getUp()),
                        elementOf(output)}))
    return op.emitOpError() << "needs one element type for query, latent, weight and output";
  return success();
}

/// The model's FLOPs are those of attention over formed keys and values. The rest comes on top.
template <typename Op>
Cost sparseAttentionCost(Op op, Value output) {
  const auto lists = static_cast<double>(op.getChosen().getType().getNumElements());
  const auto count = static_cast<double>(shapeOf(op.getChosen())[2]);
  const double gathered = lists * shapeOf(op.getLatent())[2];
  const double sizes = op.getQuery().getType().getNumElements() + typeOf(output).getNumElements();
  const double seen = std::min<double>(count, shapeOf(op.getLatent())[1]);
  const double attending = seen * (2 - seen / shapeOf(op.getLatent())[1]) * sizes;
  const double projecting = 2 * lists / count * op.getUp().getType().getNumElements();
  return {attending + projecting, std::max(0.0, 4 * gathered * shapeOf(output)[2] - attending),
          gathered};
}

/// The query, latent, weight and chosen keys.
template <typename Op>
SmallVector<TensorMapping, 3> mapSparseAttention(ShardingRule &rule, Op op) {
  ArrayRef<int64_t> q = shapeOf(op.getQuery());
  DimMapping batch = rule.factor(q[0]), heads = rule.factor(q[2]);
  auto [queries, keys] = rule.queriesAndKeys(q[1]);
  DimMapping rows = {heads.front(), rule.factor(shapeOf(op.getUp())[0] / q[2], Axes()).front()};
  return {TensorMapping{{batch, queries, heads, {}}}, TensorMapping{{batch, keys, {}}},
          TensorMapping{{rows, {}}}, TensorMapping{{batch, queries, {}}}};
}

class GatheredAttention {
public:
  template <typename Op>
  GatheredAttention(GraphBuilder &b, const DeviceMesh &mesh, Op op)
      : b(b), mesh(mesh), scale(op.getScale().convertToFloat()) {
    Tensor query = b(op.getQuery()), latent = b(op.getLatent()), chosen = b(op.getChosen());
    if (!mesh.ring().empty())
      latent = mesh.allGather(latent, mesh.ring(), 1);
    const int64_t count = chosen.shape()[2];
    length = latent.shape()[1];
    tokens = rowsOf(chosen.shape());
    heads = query.shape()[2];
    rank = shapeOf(op.getUp())[1];
    width = latent.shape()[2];
    none = rowsOf(latent.shape());
    most = gatheredAtOnce / (count * width);

    const int64_t own = query.shape()[3] - (width - rank), each = shapeOf(op.getUp())[0] / heads;
    auto ups = b(op.getUp()).reshape({heads, each, rank}).split(1, {own, each - own});
    keyUp = ups[0];
    valueUp = ups[1];
    auto parts = query.reshape({tokens, heads, query.shape()[3]}).split(2, {own, width - rank});
    ownQueries = swapped(parts[0]);
    queries = concat({swapped(batchMatmul(ownQueries, keyUp)), parts[1]}, 2);

    // A last row of zeros stands for no key.
    table = zeroPadded(latent.reshape({none, width}), 0, none + 1);
    Tensor rows = b.iota(chosen.shape(), 0) * static_cast<double>(length) + chosen;
    ids = select(less(chosen, chosen.filled(0)), rows.filled(none), rows).reshape({tokens, count});
  }

  Tensor forward() const {
    SmallVector<Tensor> means;
    for (auto [query, rows] : llvm::zip_equal(inChunks(queries, 0, most), inChunks(ids, 0, most))) {
      Tensor keys = rowsAt(table, rows);
      means.push_back(batchMatmul(probabilities(query, keys, rows).to(keys.element()), keys));
    }
    return swapped(batchMatmul(latentPart(concat(means, 0)), valueUp, {.transposeRhs = true}));
  }

  /// The gradients of the query, the latent and the weight.
  std::array<Tensor, 3> backward(Tensor dOutput) const {
    const Type element = table.element();
    dOutput = swapped(dOutput.reshape({tokens, heads, dOutput.shape()[3]}));
    Tensor dMeans = zeroPadded(swapped(batchMatmul(dOutput, valueUp)), 2, width);
    Tensor dTable = b.constant(typeOf(table).clone(b.getF32Type()), 0);
    SmallVector<Tensor> means, dQueries;
    for (auto [query, rows, dMean] : llvm::zip_equal(
             inChunks(queries, 0, most), inChunks(ids, 0, most), inChunks(dMeans, 0, most))) {
      Tensor keys = rowsAt(table, rows), p = probabilities(query, keys, rows);
      Tensor narrow = p.to(element);
      Tensor dp = batchMatmul(dMean, keys, {.transposeRhs = true}).widened();
      Tensor dScores = (p * (dp - (p * dp).rowSum().alongRows(p.shape()[2])) * scale).to(element);
      means.push_back(batchMatmul(narrow, keys));
      dQueries.push_back(batchMatmul(dScores, keys));
      Tensor dKeys = batchMatmul(narrow, dMean, {.transposeLhs = true});
      dKeys = batchMatmul(dScores, query, {.transposeLhs = true, .addend = dKeys});
      dTable = b(ScatterAddOp::create(b, dTable.getType(), dTable, rows, dKeys,
                                      b.getI64IntegerAttr(none)));
    }
    Tensor dAbsorbed = concat(dQueries, 0), dProjected = latentPart(dAbsorbed);
    Tensor dOwn = swapped(batchMatmul(dProjected, keyUp, {.transposeRhs = true}));
    Tensor dKeyUp = batchMatmul(ownQueries, dProjected, {.transposeLhs = true});
    Tensor dValueUp = batchMatmul(dOutput, latentPart(concat(means, 0)), {.transposeLhs = true});
    Tensor dLatent = withoutPadding(dTable, 0, none).reshape({none / length, length, width});
    if (!mesh.ring().empty())
      dLatent = mesh.reduceScatter(dLatent, mesh.ring(), 1);
    return {concat({dOwn, dAbsorbed.split(2, {rank, width - rank})[1]}, 2), dLatent.to(element),
            concat({dKeyUp.widened(), dValueUp.widened()}, 1)};
  }

private:
  /// Between [tokens, heads, size] and [heads, tokens, size].
  static Tensor swapped(Tensor x) { return x.transpose({1, 0, 2}).apply<CopyOp>(); }

  /// From [tokens, heads, width] to [heads, tokens, rank].
  Tensor latentPart(Tensor x) const { return swapped(withoutPadding(x, 2, rank)); }

  /// In f32.
  Tensor probabilities(Tensor query, Tensor keys, Tensor rows) const {
    const int64_t count = rows.shape()[1];
    Tensor scores = batchMatmul(query, keys, {.transposeRhs = true, .scale = scale}).widened();
    Tensor row = rows.broadcast(scores.shape(), {0, 2});
    scores = select(less(row, row.filled(none)), scores, scores.filled(-1e30));
    Tensor terms =
        (scores - scores.reduce(ReduceKind::Max, 2).alongRows(count)).apply<math::ExpOp>();
    return terms / terms.rowSum().alongRows(count);
  }

  GraphBuilder &b;
  const DeviceMesh &mesh;
  float scale;
  /// `width` is a latent's with its shared part, and `most` the tokens of a chunk.
  int64_t tokens = 0, length = 0, heads = 0, rank = 0, width = 0, none = 0, most = 0;
  Tensor keyUp, valueUp; ///< U and V: [heads, size, rank]
  Tensor ownQueries;     ///< [heads, tokens, own]
  Tensor queries;        ///< [tokens, heads, width]
  Tensor table, ids;     ///< [none + 1, width], and each token's rows of it
};

} // namespace

LogicalResult SparseAttentionOp::verify() { return verifySparseAttention(*this, getResult()); }
LogicalResult SparseAttentionGradOp::verify() { return verifySparseAttention(*this, getDResult()); }

Cost SparseAttentionOp::getCost() { return sparseAttentionCost(*this, getResult()); }

Cost SparseAttentionGradOp::getCost() {
  Cost forward = sparseAttentionCost(*this, getDResult());
  return {2 * forward.flops, forward.flops + 3 * forward.recomputedFlops, 2 * forward.gathered};
}

void SparseAttentionOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  sweep.flush();
  auto grad = SparseAttentionGradOp::create(sweep.builder, getQuery().getType(),
                                            getLatent().getType(), wideType(getUp()), getQuery(),
                                            getLatent(), getUp(), g, getChosen(), getScaleAttr());
  sweep.addEach(getOperands(), grad->getResults());
}

void SparseAttentionOp::populateShardingRule(ShardingRule &rule) {
  rule.operands = mapSparseAttention(rule, *this);
  rule.results = {rule.operands[0]};
}

void SparseAttentionGradOp::populateShardingRule(ShardingRule &rule) {
  auto all = mapSparseAttention(rule, *this);
  rule.operands = {all[0], all[1], all[2], all[0], all[3]};
  rule.results = {all[0], all[1], all[2]};
}

DecodeKind SparseAttentionOp::getDecodeKind() { return DecodeKind::KvCache; }

/// The cache holds only the latents.
SmallVector<Value> SparseAttentionOp::decode(DecodeState &state) {
  Tensor latents = state.cached(getLatent());
  Tensor query = state.bySequence(getQuery()), chosen = state.bySequence(getChosen());
  Shape shape(query.shape());
  shape.back() = shapeOf(*this).back();
  return {state.byToken(SparseAttentionOp::create(state.builder, getType().clone(shape), query,
                                                  latents, getUp(), chosen, getScaleAttr()))};
}

SmallVector<Value> SparseAttentionOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  return {GatheredAttention(b, mesh, *this).forward().reshape(shapeOf(*this))};
}

SmallVector<Value> SparseAttentionGradOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  SmallVector<Value> gradients;
  for (auto [gradient, result] :
       llvm::zip_equal(GatheredAttention(b, mesh, *this).backward(b(getDResult())), getResults()))
    gradients.push_back(gradient.reshape(shapeOf(result)));
  return gradients;
}

} // namespace lfc::graph
