#include "dialects/graph/DecodeState.h"

using namespace mlir;

namespace lfc::graph {
namespace {

Tensor gatherTokens(Tensor x, Tensor sources) {
  Shape shape(sources.shape());
  llvm::append_range(shape, x.shape().drop_front(2));
  int64_t tokens = rowsBefore(x.shape(), 2);
  // A table holds reals, and f32 is exact for any index into a KV cache.
  Tensor table = x.element().isInteger() ? x.widened() : x;
  return rowsAt(table.reshape({tokens, typeOf(x).getNumElements() / tokens}), sources)
      .reshape(shape)
      .to(x.element());
}

} // namespace

void DecodeState::addTo(ModuleOp module, DecodeKind kind, const DeviceMesh &mesh,
                        int64_t cacheLength) {
  SmallVector<StateOp> states;
  for (auto task : module.getOps<func::FuncOp>()) {
    auto ops = llvm::filter_to_vector(task.getOps<DecodeOpInterface>(), [&](DecodeOpInterface op) {
      return op.getDecodeKind() == kind;
    });
    if (ops.empty())
      continue;
    GraphBuilder b(ops.front());
    DecodeState state(b, mesh, ops.front(), cacheLength, states);
    for (DecodeOpInterface op : ops) {
      b.setInsertionPoint(op);
      b.actFor(op);
      op->replaceAllUsesWith(op.decode(state));
      op.erase();
    }
  }
}

DecodeState::DecodeState(GraphBuilder &b, const DeviceMesh &mesh, DecodeOpInterface first,
                         int64_t cacheLength, SmallVector<StateOp> &states)
    : builder(b), mesh(mesh),
      batch(b, shapeOf(first->getOperand(0))[0], shapeOf(first->getOperand(0))[1]),
      sequences(batch.isEndToEnd() ? batch.slots() : shapeOf(first->getOperand(0))[0]),
      width(rowsBefore(shapeOf(first->getOperand(0)), 2) / sequences), cacheLength(cacheLength),
      starts(b.input("chunk_starts", sequences, b.getI32Type())),
      lengths(b.input("chunk_lengths", sequences, b.getI32Type())), states(states) {
  if (first.getDecodeKind() == DecodeKind::KvCache) {
    constexpr int64_t queryWord = 2;
    cachePlaces = batch.tokenInput("cache_places").flattened();
    Tensor word = b.iota({sequences, originWords}, 1);
    origin = keepWhere(equal(word, word.filled(queryWord)), starts.alongRows(originWords));
    return;
  }
  isReal = less(b.iota({sequences, width}, 1), lengths.alongRows(width));
  // A sequence that rests has no tokens, and starts at position 0 too.
  Tensor zero = lengths.filled(0);
  goesOn = less(zero, select(equal(lengths, zero), zero.filled(1), starts));
}

Tensor DecodeState::bySequence(Value x) const {
  if (!batch.isEndToEnd())
    return builder(x);
  return gatherTokens(builder(x),
                      builder.input("chunk_tokens", {sequences, width}, builder.getI32Type()));
}

Tensor DecodeState::byToken(Value x) const {
  return batch.isEndToEnd() ? gatherTokens(builder(x), batch.tokenInput("token_places"))
                            : builder(x);
}

Tensor DecodeState::readNext(StringRef prefix, ArrayRef<int64_t> shape, Type element) {
  if (next == states.size())
    states.push_back(builder.declareState(starts.getDefiningOp()->getParentOfType<ModuleOp>(),
                                          prefix + Twine(next), ShapedType::getNumElements(shape),
                                          element, MemoryKind::Other));
  return builder.read(states[next], 0, shape);
}

Tensor DecodeState::cached(Value incoming) {
  Shape shape(shapeOf(incoming));
  int64_t tokens = rowsBefore(shape, 2), size = typeOf(incoming).getNumElements() / tokens;
  Tensor old = readNext("cache.", {sequences * cacheLength, size}, elementOf(incoming));
  Tensor rows = builder(incoming).reshape({tokens, size});
  Tensor all = builder(ScatterOp::create(builder, old.getType(), old, cachePlaces, rows));
  keep(all);
  shape[0] = sequences;
  shape[1] = cacheLength;
  return all.reshape(shape);
}

Tensor DecodeState::recall(ArrayRef<int64_t> shape) {
  Tensor old = readNext("recurrent.", shape, builder.getF32Type());
  return keepWhere(goesOn.broadcast(shape, 0), old);
}

void DecodeState::keep(Tensor state) { builder.write(states[next++], 0, state); }

} // namespace lfc::graph
