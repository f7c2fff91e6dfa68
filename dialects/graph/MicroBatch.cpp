#include "dialects/graph/MicroBatch.h"

using namespace mlir;

namespace lfc::graph {
namespace {

constexpr int64_t boundWords = 4;

/// For each batch entry, [m, n] x [n, ...]. Ones and zeros pick the terms, so sums of counts are
/// exact.
Tensor combine(Tensor picks, bool transposed, Tensor x) {
  GraphBuilder &b = x.getBuilder();
  Shape shape(x.shape());
  shape[1] = picks.shape()[transposed ? 2 : 1];
  int64_t columns = ShapedType::getNumElements(x.shape().drop_front(2));
  Type type = typeOf(x).clone({shape[0], shape[1], columns});
  return b(BatchMatmulOp::create(b, type, onesWhere(picks),
                                 x.reshape({shape[0], x.shape()[1], columns}), nullptr, transposed,
                                 false, nullptr, nullptr))
      .reshape(shape);
}

} // namespace

MicroBatch::MicroBatch(GraphBuilder &b, int64_t batchSize, int64_t length)
    : b(b), layout(b.getInsertionBlock()->getParentOp()->getAttrOfType<BatchAttr>(batchKey)),
      batchSize(batchSize), length(length) {}

ExtentAttr MicroBatch::extent(StringRef name, int64_t size) const {
  return layout && layout.getCounted()
             ? ExtentAttr::get(b.getContext(), b.getStringAttr(name), size, 1, 0, false)
             : nullptr;
}

Tensor MicroBatch::tokenInput(StringRef name, std::optional<int64_t> words) const {
  Shape shape = {batchSize, length};
  if (words)
    shape.push_back(*words);
  return sequenceInput(name, shape, b.getI32Type(), extent("tokens", length));
}

Tensor MicroBatch::sequenceInput(StringRef name, ArrayRef<int64_t> shape, Type element,
                                 ExtentAttr follows) const {
  constexpr std::array<StringRef, 3> axes = {"batch", "sequence", "words"};
  return b.input(name, shape, element, ArrayRef(axes).take_front(shape.size()), follows);
}

Tensor MicroBatch::batchInput(StringRef name, ArrayRef<int64_t> rest, Type element) const {
  constexpr std::array<StringRef, 3> axes = {"batch", "slots", "words"};
  Shape shape = {batchSize};
  llvm::append_range(shape, rest);
  return b.input(name, shape, element, ArrayRef(axes).take_front(shape.size()));
}

Tensor MicroBatch::isReal() const {
  return less(b.iota({batchSize, length}, 1),
              batchInput("lengths", {}, b.getI32Type()).alongRows(length));
}

SmallVector<Tensor, 3> MicroBatch::bounds() const {
  auto words =
      batchInput("bounds", {slots(), boundWords}, b.getI32Type()).splitEvenly(2, boundWords);
  for (Tensor &word : words)
    word = word.reshape({batchSize, slots()});
  return words;
}

Tensor MicroBatch::lengths() const {
  if (!isEndToEnd())
    return batchInput("lengths", {}, b.getI32Type()).reshape({batchSize, 1});
  auto words = bounds();
  return words[1] - words[0] - (words[3] - words[2]);
}

Tensor MicroBatch::membership() const {
  auto words = bounds();
  Tensor token = b.iota({batchSize, slots(), length}, 2);
  auto isBefore = [&](int word) { return less(token, words[word].alongRows(length)); };
  Tensor never = less(token, token), isInGap = select(isBefore(2), never, isBefore(3));
  return select(isBefore(0), never, select(isInGap, never, isBefore(1)));
}

Tensor MicroBatch::sumBySequence(Tensor x) const {
  if (isEndToEnd())
    return combine(membership(), false, x);
  Shape shape(x.shape());
  shape[1] = 1;
  return keepWhere(isReal().broadcast(x.shape(), {0, 1}), x)
      .reduce(ReduceKind::Sum, 1)
      .reshape(shape);
}

Tensor MicroBatch::forTokens(Tensor each) const {
  if (isEndToEnd())
    return combine(membership(), true, each);
  Shape shape(each.shape()), rest(each.shape()), kept = llvm::to_vector<4>(llvm::seq(each.rank()));
  shape[1] = length;
  rest.erase(rest.begin() + 1);
  kept.erase(kept.begin() + 1);
  return each.reshape(rest).broadcast(shape, kept);
}

Tensor MicroBatch::sumOfEarlier(Tensor x) const {
  Tensor inEntry = b(PrefixSumOp::create(b, x.getType(), x, 1));
  if (!isEndToEnd())
    return inEntry;
  Tensor isEarlier = less(b.iota({batchSize, slots(), length}, 2), bounds()[0].alongRows(length));
  return inEntry - forTokens(combine(isEarlier, false, x));
}

Tensor MicroBatch::random(Tensor state, ArrayRef<int64_t> shape, int64_t draw) const {
  if (!isEndToEnd())
    return b.random(state, shape, draw);
  int64_t stride = ShapedType::getNumElements(shape.drop_front(2));
  Tensor tokens = tokenInput("numbers").broadcast(shape, {0, 1});
  Tensor places =
      shape.size() == 2 ? tokens.filled(0) : b.iota({batchSize, length, stride}, 2).reshape(shape);
  return b(RandomAtOp::create(b, RankedTensorType::get(shape, b.getF32Type()), state, tokens,
                              places, stride, draw));
}

} // namespace lfc::graph
