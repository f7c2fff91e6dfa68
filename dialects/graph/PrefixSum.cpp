// A prefix sum is a tree. On the way up, runs of elements are summed, then runs of those sums, and
// so on. On the way down, each run is added up from where the level above says that it starts. So
// the work is linear in the length, and each level is one kernel each way. Ranks meet at the root.

#include "dialects/graph/ReverseSweep.h"
#include "dialects/graph/Sharding.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// A run is unrolled, and its kernel has a result for each element.
constexpr int64_t longestRun = 16;

/// Along the middle of [pieces, length, columns]. `startsOf` turns the pieces' totals, which are
/// [pieces, columns], into the sums of all that comes before them.
Tensor prefixSum(Tensor x, function_ref<Tensor(Tensor)> startsOf) {
  int64_t pieces = x.shape()[0], length = x.shape()[1], columns = x.shape()[2];
  int64_t runs = llvm::divideCeilSigned(length, longestRun);
  int64_t run = llvm::divideCeilSigned(length, runs);
  x = zeroPadded(x, 1, runs * run);
  Tensor byRun = x.reshape({pieces * runs, run, columns});

  Tensor totals = byRun.reduce(ReduceKind::Sum, 1);
  Tensor starts =
      runs == 1 ? startsOf(totals) : prefixSum(totals.reshape({pieces, runs, columns}), startsOf);
  SmallVector<Tensor> sums = {starts.reshape({pieces * runs, 1, columns}).apply<CopyOp>()};
  for (SmallVector<Tensor, 3> all = byRun.splitEvenly(1, run); Tensor each : llvm::drop_end(all))
    sums.push_back(sums.back() + each);

  return withoutPadding(concat(sums, 1).reshape(x.shape()), 1, length);
}

/// For each of this rank's pieces, the sum of the `totals` of earlier pieces on any rank. Both are
/// [rows, pieces, columns]. The pieces' numbers travel with them, so any way of dealing will do.
Tensor startsAmongRanks(Tensor totals, const DeviceMesh &mesh, const Axes &axes) {
  GraphBuilder &b = totals.getBuilder();
  int64_t rows = totals.shape()[0], pieces = totals.shape()[1], columns = totals.shape()[2];
  int64_t members = mesh.sizeOf(axes), elements = rows * pieces * columns;
  Tensor own = mesh.slice(b.iota(members * pieces, 0), {{axes}, {}}).widened();
  auto all =
      mesh.allGather(concat({totals.flattened(), own}, 0).reshape({1, elements + pieces}), axes, 0)
          .split(1, {elements, pieces});

  Shape pairs = {members, pieces, rows, pieces, columns};
  Tensor others = all[0].reshape({members, rows, pieces, columns}).broadcast(pairs, {0, 2, 1, 4});
  Tensor isEarlier = less(all[1].broadcast(pairs, {0, 1}), own.broadcast(pairs, 3));
  return select(isEarlier, others, others.filled(0)).reduce(ReduceKind::Sum, {0, 1});
}

} // namespace

LogicalResult PrefixSumOp::verify() {
  if (getDimension() >= getType().getRank())
    return emitOpError() << "sums along dimension " << getDimension() << " of " << getType();
  return success();
}

/// An element reaches all later ones: the total, less those up to itself.
void PrefixSumOp::differentiate(ReverseSweep &sweep) {
  GraphBuilder &b = sweep.builder;
  Tensor g = sweep.gradientOf(getResult());
  sweep.add(getInput(), [&] {
    Tensor total = g.reduce(ReduceKind::Sum, getDimension())
                       .broadcast(g.shape(), otherDimensions(getDimension(), g.rank()));
    return total - (b(PrefixSumOp::create(b, g.getType(), g, getDimension())) + g);
  });
}

/// Ranks may share even the summed dimension: the op itself fetches what comes before their part.
void PrefixSumOp::populateShardingRule(ShardingRule &rule) {
  rule.operands = rule.results = {rule.freely(*this)};
}

SmallVector<Value> PrefixSumOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  Axes axes = mesh.rememberedAxes(*this, getDimension());
  ArrayRef<int64_t> shape = shapeOf(*this);
  int64_t rows = rowsBefore(shape, getDimension()), length = shape[getDimension()];
  int64_t columns = ShapedType::getNumElements(shape.drop_front(getDimension() + 1));
  // A zigzag may part a rank's elements in the middle, and nowhere else.
  int64_t pieces = without(axes, mesh.ring()).size() < axes.size() && length % 2 == 0 ? 2 : 1;

  auto startsOf = [&](Tensor totals) {
    return axes.empty() ? totals.filled(0)
                        : startsAmongRanks(totals.reshape({rows, pieces, columns}), mesh, axes);
  };
  return {prefixSum(b(getInput()).reshape({rows * pieces, length / pieces, columns}), startsOf)
              .reshape(shape)};
}

} // namespace lfc::graph
