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

} // namespace lfc::graph
