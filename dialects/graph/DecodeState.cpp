#include "dialects/graph/DecodeState.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// `shape` with other sizes for its first two dimensions.
Shape leadingWith(ArrayRef<int64_t> shape, int64_t first, int64_t second) {
  Shape result = {first, second};
  llvm::append_range(result, shape.drop_front(2));
  return result;
}

Tensor withLeading(Tensor x, int64_t first, int64_t second) {
  return x.reshape(leadingWith(x.shape(), first, second));
}

/// A row for each token.
Tensor asRows(Tensor x) {
  int64_t tokens = rowsBefore(x.shape(), 2);
  return x.reshape({tokens, typeOf(x).getNumElements() / tokens});
}

Tensor gatherTokens(Tensor x, Tensor sources) {
  // A table holds reals, and f32 is exact for any index into a KV cache.
  Tensor table = x.element().isInteger() ? x.widened() : x;
  return rowsAt(asRows(table), sources)
      .reshape(leadingWith(x.shape(), sources.shape()[0], sources.shape()[1]))
      .to(x.element());
}

} // namespace

void DecodeState::addTo(ModuleOp module, DecodeKind kind, const DeviceMesh &mesh, bool hasRings) {
  SmallVector<StateOp> states;
  for (auto task : module.getOps<func::FuncOp>()) {
    auto ops = llvm::filter_to_vector(task.getOps<DecodeOpInterface>(), [&](DecodeOpInterface op) {
      return op.getDecodeKind() == kind;
    });
    if (ops.empty() || !generates(task))
      continue;
    GraphBuilder b(ops.front());
    DecodeState state(b, mesh, ops.front(), hasRings, states);
    for (DecodeOpInterface op : ops) {
      b.setInsertionPoint(op);
      b.actFor(op);
      op->replaceAllUsesWith(op.decode(state));
      op.erase();
    }
  }
}

DecodeState::DecodeState(GraphBuilder &b, const DeviceMesh &mesh, DecodeOpInterface first,
                         bool hasRings, SmallVector<StateOp> &states)
    : builder(b), mesh(mesh),
      batch(b, shapeOf(first->getOperand(0))[0], shapeOf(first->getOperand(0))[1]),
      sequences(batch.slots()), width(rowsBefore(shapeOf(first->getOperand(0)), 2) / sequences),
      cacheLength(first->getParentOp()->getAttrOfType<BatchAttr>(batchKey).getSequence()),
      hasRings(hasRings), starts(b.input("starts", sequences, b.getI32Type())),
      lengths(b.input("counts", sequences, b.getI32Type())), states(states) {
  isReal = less(b.iota({sequences, width}, 1), lengths.alongRows(width));
  if (first.getDecodeKind() == DecodeKind::KvCache) {
    cachePlaces = batch.tokenInput("cache_places").flattened();
    origin = originAt(starts);
    return;
  }
  // A sequence that rests has no tokens, and starts at position 0 too.
  Tensor zero = lengths.filled(0);
  goesOn = less(zero, select(equal(lengths, zero), zero.filled(1), starts));
}

Tensor DecodeState::originAt(Tensor firstQueries) const {
  constexpr int64_t queryWord = 2;
  Tensor word = builder.iota({sequences, originWords}, 1);
  return keepWhere(equal(word, word.filled(queryWord)), firstQueries.alongRows(originWords));
}

Tensor DecodeState::bySequence(Value x) const {
  if (width == 1)
    return withLeading(builder(x), sequences, 1);
  return gatherTokens(builder(x),
                      builder.input("sequence_tokens", {sequences, width}, builder.getI32Type()));
}

Tensor DecodeState::byToken(Value x) const {
  return width == 1 ? withLeading(builder(x), 1, sequences)
                    : gatherTokens(builder(x), batch.tokenInput("token_places"));
}

Tensor DecodeState::readNext(StringRef prefix, ArrayRef<int64_t> shape, Type element) {
  if (next == states.size())
    states.push_back(builder.declareState(starts.getDefiningOp()->getParentOfType<ModuleOp>(),
                                          prefix + Twine(next), ShapedType::getNumElements(shape),
                                          element, MemoryKind::Cache));
  return builder.read(states[next++], 0, shape);
}

Tensor DecodeState::cached(Value incoming) {
  Tensor rows = asRows(builder(incoming));
  Tensor old = readNext("cache.", {sequences * cacheLength, rows.shape()[1]}, rows.element());
  Tensor all = builder(ScatterOp::create(builder, old.getType(), old, cachePlaces, rows));
  keep(all);
  return all.reshape(leadingWith(shapeOf(incoming), sequences, cacheLength));
}

Tensor DecodeState::ringRows(Tensor positions, int64_t window) const {
  return builder.iota(positions.shape(), 0) * static_cast<double>(window) +
         remainder(positions, window);
}

Tensor DecodeState::ringStarts(int64_t window) const {
  return atMost(starts, starts.filled(width == 1 ? window - 1 : window));
}

Tensor DecodeState::recent(Value incoming, int64_t window) {
  Tensor rows = asRows(bySequence(incoming)), seen;
  Tensor old = readNext("cache.", {sequences * window, rows.shape()[1]}, rows.element());
  if (width > 1) { // a chunk would overwrite what its first tokens see, so they get a copy
    Shape shape = {sequences, window + width};
    Tensor place = builder.iota(shape, 1), kept = ringStarts(window).alongRows(shape[1]);
    Tensor earlier = rowsAt(old, ringRows(starts.alongRows(shape[1]) - kept + place, window));
    Tensor own = rowsAt(rows, builder.iota(shape, 0) * static_cast<double>(width) +
                                  atMost(atLeast(place - kept, 0), place.filled(width - 1)));
    seen = select(less(place, kept).alongRows(rows.shape()[1]), earlier.widened(), own.widened())
               .to(rows.element());
  }
  Tensor fromEnd = lengths.alongRows(width) - builder.iota({sequences, width}, 1);
  Tensor none = fromEnd.filled(-1);
  Tensor places = select(less(fromEnd.filled(window), fromEnd), none,
                         select(isReal, ringRows(positions(), window), none));
  Tensor all = builder(ScatterOp::create(builder, old.getType(), old, places.flattened(), rows));
  keep(all);
  return seen ? seen.reshape(leadingWith(shapeOf(incoming), sequences, window + width))
              : all.reshape(leadingWith(shapeOf(incoming), sequences, window));
}

Tensor DecodeState::recall(ArrayRef<int64_t> shape) {
  Tensor old = readNext("recurrent.", shape, builder.getF32Type());
  return keepWhere(goesOn.broadcast(shape, 0), old);
}

} // namespace lfc::graph
