#include "dialects/graph/Recurrence.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// Where each piece of a sequence lies once the ranks' pairs are joined.
SmallVector<int32_t> placesOfPieces(const DeviceMesh &mesh) {
  const int64_t count = 2 * mesh.sizeOf(mesh.ring());
  auto pieces = llvm::to_vector(llvm::seq(count));
  int64_t share = count;
  for (int64_t axis : mesh.ring()) {
    const int64_t half = share / mesh.sizeOf(axis) / 2;
    SmallVector<int64_t> dealt;
    for (int64_t start = 0; start < count; start += share)
      for (int64_t early = 0; early < share / 2; early += half)
        for (int64_t first : {early, share - half - early})
          llvm::append_range(dealt, ArrayRef(pieces).slice(start + first, half));
    pieces = std::move(dealt);
    share = 2 * half;
  }
  SmallVector<int32_t> places(count);
  for (auto [place, piece] : llvm::enumerate(pieces))
    places[piece] = static_cast<int32_t>(place);
  return places;
}

} // namespace

Tensor sliceAt(Tensor x, int64_t dimension, int64_t index) {
  Shape sizes = {index, 1, x.shape()[dimension] - index - 1}, rest(x.shape());
  llvm::erase(sizes, 0);
  rest.erase(rest.begin() + dimension);
  return x.split(dimension, sizes)[index > 0 ? 1 : 0].reshape(rest);
}

Tensor paddedPositions(Tensor positions, int64_t length) {
  const int64_t real = positions.shape()[1];
  if (real == length)
    return positions;
  Tensor last = sliceAt(positions, 1, real - 1).alongRows(length - real);
  return concat({positions, last + positions.getBuilder().iota(last.shape(), 1) + 1}, 1);
}

Tensor RingPieces::parted(Tensor x) const {
  if (!hasRing())
    return x;
  Shape shape(x.shape());
  shape[0] *= 2;
  shape[1] /= 2;
  return x.reshape(shape);
}

Tensor RingPieces::joined(Tensor x) const {
  if (!hasRing())
    return x;
  Shape shape(x.shape());
  shape[0] /= 2;
  shape[1] *= 2;
  // No strides lead across a gap between the pieces.
  return (x.getDefiningOp<SplitOp>() ? x.apply<CopyOp>() : x).reshape(shape);
}

Tensor RingPieces::gather(Tensor own) const {
  const int64_t batch = own.shape()[0] / 2, elements = typeOf(own).getNumElements() / batch / 2;
  Tensor pair = own.reshape({batch, 2, elements}).transpose({1, 0, 2}).apply<CopyOp>();
  Tensor all = mesh.allGather(pair.reshape({2, batch * elements}), mesh.ring(), 0);
  const int64_t count = all.shape()[0];
  Tensor places = own.getBuilder().table<int32_t>(count, placesOfPieces(mesh));
  return rowsAt(all, places).reshape({count, batch, elements});
}

Tensor RingPieces::keep(Tensor all, ArrayRef<int64_t> shape) const {
  return mesh.slice(all, {{mesh.ring(), {}, {}}, {}})
      .transpose({1, 0, 2})
      .apply<CopyOp>()
      .reshape(shape);
}

Tensor RingPieces::passOn(Tensor own, Direction direction) const {
  Tensor all = gather(own);
  const int64_t others = all.shape()[0] - 1;
  Tensor zeros =
      own.getBuilder().constant(typeOf(all).clone({1, all.shape()[1], all.shape()[2]}), 0);
  return keep(direction == Direction::Forward ? concat({zeros, all.split(0, {others, 1})[0]}, 0)
                                              : concat({all.split(0, {1, others})[1], zeros}, 0),
              own.shape());
}

Tensor RingPieces::whole(Tensor x) const {
  if (!hasRing())
    return x;
  Shape shape(x.shape());
  shape[1] *= mesh.sizeOf(mesh.ring());
  Tensor all = gather(x.element().isInteger() ? parted(x).widened() : parted(x));
  return all.transpose({1, 0, 2}).apply<CopyOp>().reshape(shape).to(x.element());
}

Tensor RingPieces::own(Tensor whole) const {
  if (!hasRing())
    return whole;
  Sharding sharding = Sharding::replicated(whole.rank());
  sharding.dimensions[1] = mesh.ring();
  return mesh.slice(whole, sharding);
}

Tensor RingPieces::ownOfSum(Tensor whole) const {
  if (!hasRing())
    return whole;
  const SmallVector<int32_t> places = placesOfPieces(mesh);
  const int64_t count = std::ssize(places), batch = whole.shape()[0];
  const int64_t elements = typeOf(whole).getNumElements() / batch / count;
  SmallVector<int32_t> rows(count * batch);
  for (int64_t row : llvm::seq(batch * count))
    rows[places[row % count] * batch + row / count] = static_cast<int32_t>(row);
  Tensor dealt = rowsAt(whole.reshape({batch * count, elements}),
                        whole.getBuilder().table<int32_t>(count * batch, rows));
  Shape shape(whole.shape());
  shape[1] /= count / 2;
  return mesh.reduceScatter(dealt, mesh.ring(), 0)
      .reshape({2, batch, elements})
      .transpose({1, 0, 2})
      .apply<CopyOp>()
      .reshape(shape);
}

} // namespace lfc::graph
