// The rules of the ops of PrimitiveOps.td.

#include "dialects/graph/ReverseSweep.h"
#include "dialects/graph/Sharding.h"

using namespace mlir;

namespace lfc::graph {
namespace {

void mapParts(ShardingRule &rule, Value whole, ValueRange pieces, int64_t along,
              SmallVectorImpl<TensorMapping> &ofWhole, SmallVectorImpl<TensorMapping> &ofPieces) {
  TensorMapping all = rule.freely(whole);
  all.dimensions[along].clear();
  ofWhole.push_back(all);
  ofPieces.assign(pieces.size(), all);
}

/// A view of a widened value is taken of the narrow one, which is what lies in memory.
bool isWidened(Value value) { return value.getDefiningOp<arith::ExtFOp>(); }

/// That of which `local` is a rank's part.
Shape globalShape(Value local, const Sharding &sharding, const DeviceMesh &mesh) {
  Shape shape(shapeOf(local));
  for (auto [size, axes] : llvm::zip_equal(shape, sharding.dimensions))
    size *= mesh.sizeOf(axes);
  return shape;
}

/// Puts a rank's share back in its place, among zeros.
Tensor unsliced(Tensor part, ShareAttr share, Tensor coordinates) {
  GraphBuilder &b = part.getBuilder();
  Shape whole(part.shape());
  whole[share.getDimension()] *= share.getCount();
  int64_t outer = rowsBefore(whole, share.getDimension()), pieces = share.getZigzag() ? 2 : 1;
  Shape all = {outer, pieces, share.getCount(), typeOf(part).getNumElements() / outer / pieces};
  Tensor own = coordinates.flattened()
                   .splitEvenly(0, typeOf(coordinates).getNumElements())[share.getCoordinate()]
                   .reshape({});
  Tensor place = b.iota(all, 2), piece = b.iota(all, 1), isEarly = equal(piece, piece.filled(0));
  Tensor isOwn =
      equal(select(isEarly, place, static_cast<double>(share.getCount() - 1) - place), own);
  return zeroUnless(isOwn, part.reshape({outer, pieces, all[3]}).broadcast(all, {0, 1, 3}))
      .reshape(whole);
}

} // namespace

//===-- Elementwise ops and sources --===//

void LogisticOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult()), y = sweep.builder(getResult());
  sweep.add(getInput(), [&] { return g * (y * (1 - y)); });
}

void CopyOp::differentiate(ReverseSweep &sweep) {
  sweep.add(getInput(), [&] { return sweep.gradientOf(getResult()); });
}

void CopyOp::populateShardingRule(ShardingRule &rule) {
  populateElementwiseRule(*this, rule);
  rule.isLinear = true;
}

bool BoundaryOp::takesBf16(OpOperand & /*operand*/) { return !getExact(); }
bool BoundaryOp::givesBf16(OpResult /*result*/) { return !getExact(); }

void BoundaryOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  sweep.add(getInput(),
            [&] { return sweep.builder(BoundaryOp::create(sweep.builder, g, getAxes())); });
}

void BoundaryOp::populateShardingRule(ShardingRule &rule) {
  rule.operands = rule.results = {rule.wholly(*this)};
  for (auto [factor, axes] :
       llvm::zip_equal(rule.factors, rule.mesh.shardingFor(getAxes()).dimensions))
    factor.fixed = axes;
}

void IotaOp::populateShardingRule(ShardingRule &rule) { rule.results = {rule.freely(*this)}; }

/// Like random numbers, it keeps its global indices.
Value IotaOp::localize(GraphBuilder &b, const DeviceMesh &mesh) {
  Sharding along = Sharding::replicated(getType().getRank());
  along.dimensions[getDimension()] = mesh.shardingOf(*this).dimensions[getDimension()];
  return mesh.slice(b.iota(globalShape(*this, along, mesh), getDimension()), along);
}

void RandomOp::populateShardingRule(ShardingRule &rule) {
  rule.operands = {rule.wholly(getState())};
  rule.results = {rule.freely(*this)};
}

Value RandomOp::localize(GraphBuilder &b, const DeviceMesh &mesh) {
  Sharding sharding = mesh.shardingOf(*this);
  return mesh.slice(b.random(b(getState()), globalShape(*this, sharding, mesh), getDraw()),
                    sharding);
}

void RandomAtOp::populateShardingRule(ShardingRule &rule) {
  rule.results = {rule.freely(*this)};
  rule.operands = {rule.wholly(getState()), rule.results[0], rule.results[0]};
}

//===-- Index maps --===//

void BroadcastOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  ArrayRef<int64_t> places = getDimensions();
  sweep.add(getInput(), [&] {
    Tensor sum = g.widened().reduce(ReduceKind::Sum, otherDimensions(places, g.rank()));
    Shape order;
    for (int64_t place : places)
      order.push_back(llvm::count_if(places, [&](int64_t other) { return other < place; }));
    return llvm::is_sorted(order) ? sum : sum.transpose(order);
  });
}

void BroadcastOp::populateShardingRule(ShardingRule &rule) {
  rule.results = {rule.freely(*this)};
  rule.operands.emplace_back();
  for (int64_t dimension : getDimensions())
    rule.operands[0].dimensions.push_back(rule.results[0].dimensions[dimension]);
}

bool ReshapeOp::takesBf16(OpOperand &operand) { return isWidened(operand.get()); }
bool ReshapeOp::givesBf16(OpResult /*result*/) { return isWidened(getInput()); }

void ReshapeOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  sweep.add(getInput(), [&] { return g.reshape(shapeOf(getInput())); });
}

/// Peels common factors off the fronts of both shapes. From where they have none, nothing is cut.
void ReshapeOp::populateShardingRule(ShardingRule &rule) {
  rule.isLinear = true;
  Shape from(shapeOf(getInput())), to(shapeOf(*this));
  rule.operands = {{SmallVector<DimMapping, 4>(from.size())}};
  rule.results = {{SmallVector<DimMapping, 4>(to.size())}};
  for (size_t i = 0, j = 0; i < from.size() && j < to.size();) {
    if (from[i] == 1 || to[j] == 1) {
      ++(from[i] == 1 ? i : j);
      continue;
    }
    int64_t common = std::gcd(from[i], to[j]);
    if (common == 1)
      break;
    unsigned shared = rule.factor(common).front();
    rule.operands[0].dimensions[i].push_back(shared);
    rule.results[0].dimensions[j].push_back(shared);
    from[i] /= common;
    to[j] /= common;
  }
}

bool SplitOp::takesBf16(OpOperand &operand) { return isWidened(operand.get()); }
bool SplitOp::givesBf16(OpResult /*result*/) { return isWidened(getInput()); }

void SplitOp::differentiate(ReverseSweep &sweep) {
  sweep.add(getInput(), [&] {
    auto parts = llvm::map_to_vector(getParts(), [&](Value part) {
      Tensor gradient = sweep.gradientOf(part);
      return gradient ? gradient : sweep.builder(part).filled(0);
    });
    return concat(parts, getDimension());
  });
}

void SplitOp::populateShardingRule(ShardingRule &rule) {
  mapParts(rule, getInput(), getParts(), getDimension(), rule.operands, rule.results);
}

void ConcatOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  auto sizes =
      llvm::map_to_vector(getParts(), [&](Value part) { return shapeOf(part)[getDimension()]; });
  for (auto [part, gradient] : llvm::zip_equal(getParts(), g.split(getDimension(), sizes)))
    sweep.add(part, [&] { return gradient; });
}

void ConcatOp::populateShardingRule(ShardingRule &rule) {
  mapParts(rule, *this, getParts(), getDimension(), rule.results, rule.operands);
}

void SliceOp::differentiate(ReverseSweep &sweep) {
  sweep.add(getInput(), [&] {
    Tensor g = sweep.gradientOf(getResult());
    for (Attribute share : llvm::reverse(getShares()))
      g = unsliced(g, cast<ShareAttr>(share), sweep.builder(getCoordinates()));
    return g;
  });
}

//===-- Reductions --===//

/// Equal maxima share the gradient, as in `torch.amax`.
void ReduceOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult()), x = sweep.builder(getInput());
  auto spread = [&](Tensor each) {
    return each.broadcast(x.shape(), otherDimensions(getDimensions(), x.rank()));
  };
  sweep.add(x, [&] {
    if (getKind() == ReduceKind::Sum)
      return spread(g);
    Tensor isLargest = equal(x, spread(sweep.builder(getResult())));
    return keepWhere(isLargest,
                     spread(g / onesWhere(isLargest).reduce(ReduceKind::Sum, getDimensions())));
  });
}

void ReduceOp::populateShardingRule(ShardingRule &rule) {
  rule.isLinear = getKind() == ReduceKind::Sum;
  rule.operands = rule.results = {rule.freely(getInput())};
  for (int64_t dimension : llvm::reverse(getDimensions())) {
    rule.results[0].dimensions.erase(&rule.results[0].dimensions[dimension]);
    if (!rule.isLinear)
      rule.factors[dimension].fixed = Axes();
  }
}

void StripSumOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  int64_t rows = rowsOf(shapeOf(getInput())), strips = g.shape()[0], columns = g.shape()[1];
  int64_t stripRows = llvm::divideCeilSigned(rows, strips);
  sweep.add(getInput(), [&] {
    Tensor all =
        g.broadcast({strips, stripRows, columns}, {0, 2}).reshape({strips * stripRows, columns});
    return withoutPadding(all, 0, rows).reshape(shapeOf(getInput()));
  });
}

} // namespace lfc::graph
