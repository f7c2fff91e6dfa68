// `graph.choose_keys`. It sorts nothing: a bisection finds the least score that is taken, a prefix
// sum numbers the keys that reach it, and a binary search finds the key that has each number.

#include "dialects/graph/DecodeState.h"
#include "dialects/graph/Recurrence.h"
#include "dialects/graph/Runs.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// After so many, what is left of a row's range is below the rounding of its scores.
constexpr int bisections = 26;
/// The most scores that are in memory at a time: each head's, and their sums.
constexpr int64_t headScoresAtOnce = 1 << 29, summedScoresAtOnce = 1 << 28;
constexpr double unseen = -3e38;

/// [batch, queries, keys], in f32.
Tensor indexScores(Tensor query, Tensor key, Tensor weights) {
  const int64_t batch = query.shape()[0], heads = query.shape()[2], keys = key.shape()[1];
  const int64_t most = headScoresAtOnce / (batch * heads * keys);
  SmallVector<Tensor> parts;
  for (auto [own, weight] : llvm::zip_equal(inChunks(query, 1, most), inChunks(weights, 1, most))) {
    const int64_t count = own.shape()[1];
    Tensor rows = own.apply<CopyOp>().reshape({batch, count * heads, query.shape()[3]});
    Tensor scores = batchMatmul(rows, key, {.transposeRhs = true});
    scores = atLeast(scores.reshape({batch, count, heads, keys}).widened(), 0);
    parts.push_back((scores * weight.alongRows(keys)).reduce(ReduceKind::Sum, 2));
  }
  return concat(parts, 1);
}

/// `spans` may be null.
Tensor visibleKeys(Tensor places, Tensor spans, Tensor keyPlaces) {
  const int64_t keys = keyPlaces.shape()[1];
  Tensor own = places.alongRows(keys), key = keyPlaces.broadcast(own.shape(), {0, 2});
  Tensor visible = less(key, own + 1), never = less(key, key);
  if (!spans)
    return visible;
  auto words = spans.splitEvenly(2, spans.shape()[2]);
  auto isBefore = [&](int word) {
    return less(key, words[word].reshape(places.shape()).alongRows(keys));
  };
  visible = select(isBefore(0), never, visible);
  if (std::ssize(words) == spanWords)
    return visible;
  return select(isBefore(3), visible, select(isBefore(4), never, visible));
}

/// For each key, how many of those up to it are among its row's `count` best.
Tensor countBest(Tensor scores, Tensor visible, int64_t count) {
  GraphBuilder &b = scores.getBuilder();
  const int64_t keys = scores.shape()[2];
  auto masked = [&](Tensor x) { return select(visible, x, x.filled(unseen)); };
  Tensor low = -masked(-scores).reduce(ReduceKind::Max, 2);
  scores = masked(scores);
  Tensor high = scores.reduce(ReduceKind::Max, 2);
  auto above = [&](Tensor bound) { return onesWhere(less(bound.alongRows(keys), scores)); };
  // Fewer than `count` lie above `high`, and enough reach `low`, if the row has as many.
  for (int step = 0; step < bisections; ++step) {
    Tensor middle = low * 0.5 + high * 0.5;
    Tensor areFew = less(above(middle).rowSum(), middle.filled(count));
    low = select(areFew, low, middle);
    high = select(areFew, middle, high);
  }
  Tensor sure = keepWhere(visible, above(high));
  Tensor tied = keepWhere(visible, 1 - onesWhere(less(scores, low.alongRows(keys)))) - sure;
  Tensor room = (static_cast<double>(count) - sure.rowSum()).alongRows(keys);
  auto upTo = [&](Tensor x) { return b(PrefixSumOp::create(b, x.getType(), x, 2)) + x; };
  Tensor ties = upTo(tied);
  return upTo(sure) + select(less(ties, room), ties, room);
}

/// Where each row of `counts` reaches 1, 2 and so on, or -1.
Tensor findSteps(Tensor counts, int64_t count) {
  GraphBuilder &b = counts.getBuilder();
  const int64_t rows = rowsOf(counts.shape()), keys = counts.shape()[2];
  const Shape shape = {rows, count};
  Tensor table = counts.apply<CopyOp>().reshape({rows * keys, 1});
  Tensor rowStart = b.iota(shape, 0) * static_cast<double>(keys), slot = b.iota(shape, 1).widened();
  Tensor found = rowStart.filled(0), end = found.filled(keys);
  for (auto step = static_cast<int64_t>(llvm::bit_floor<uint64_t>(keys)); step > 0; step /= 2) {
    Tensor next = found + static_cast<double>(step);
    next = select(less(next, end), next, end);
    Tensor before = rowsAt(table, rowStart + next + -1).reshape(shape);
    found = select(less(slot, before), found, next);
  }
  return select(less(found, end), found, found.filled(-1))
      .reshape({counts.shape()[0], counts.shape()[1], count});
}

} // namespace

LogicalResult ChooseKeysOp::verify() {
  ArrayRef<int64_t> query = shapeOf(getQuery()), key = shapeOf(getKey()), result = shapeOf(*this);
  if (query.size() != 4 || key.size() != 3 || query[0] != key[0] || query[3] != key[2] ||
      elementOf(getQuery()) != elementOf(getKey()) || shapeOf(getWeights()) != query.drop_back())
    return emitOpError() << "cannot score " << getKey().getType() << " with "
                         << getQuery().getType() << " and " << getWeights().getType();
  ArrayRef<int64_t> tokens = query.take_front(2);
  if (shapeOf(getPlaces()) != tokens || result.size() != 3 || result.drop_back() != tokens)
    return emitOpError() << "needs a place and a list of keys for each of [" << tokens
                         << "] queries";
  ArrayRef<int64_t> spans = getSpans() ? shapeOf(getSpans()) : ArrayRef<int64_t>();
  ArrayRef<int64_t> spanned = getStride() > 1 ? key.take_front(2) : tokens;
  if (getSpans() && (spans.size() != 3 || spans.drop_back() != spanned ||
                     (spans[2] != spanWords && spans[2] != longSpanWords)))
    return emitOpError() << "needs spans of 2 or 5 words for each of [" << spanned << "] tokens";
  if (getStride() < 1 || (getStride() > 1 && getSpans() && spans[2] != spanWords))
    return emitOpError() << "needs a stride of 1, or else a longer one and spans without gaps";
  return success();
}

bool ChooseKeysOp::takesBf16(OpOperand &operand) { return operand.getOperandNumber() < 2; }
bool ChooseKeysOp::givesBf16(OpResult /*result*/) { return false; }

/// Half of the scores are masked.
Cost ChooseKeysOp::getCost() {
  const double half = static_cast<double>(shapeOf(getKey())[1]) *
                      getQuery().getType().getNumElements() / getStride();
  return {half, half};
}

void ChooseKeysOp::populateShardingRule(ShardingRule &rule) {
  const DimMapping batch = rule.factor(shapeOf(*this)[0]);
  auto [queries, keys] = rule.queriesAndKeys(shapeOf(*this)[1]);
  const TensorMapping lists{{batch, queries, {}}};
  rule.operands = {TensorMapping{{batch, queries, {}, {}}}, TensorMapping{{batch, keys, {}}}, lists,
                   TensorMapping{{batch, queries}}};
  if (getSpans()) // which also say where the keys' runs end
    rule.operands.push_back(getStride() > 1 ? rule.operands[1] : lists);
  rule.results = {lists};
}

DecodeKind ChooseKeysOp::getDecodeKind() { return DecodeKind::KvCache; }

SmallVector<Value> ChooseKeysOp::decode(DecodeState &state) {
  GraphBuilder &b = state.builder;
  Tensor keys = state.cached(getKey());
  Tensor query = state.bySequence(getQuery()), weights = state.bySequence(getWeights());
  Type type = getType().clone({state.sequences, state.width, shapeOf(*this)[2]});
  return {state.byToken(ChooseKeysOp::create(b, type, query, keys, weights, state.positions(),
                                             nullptr, getStride()))};
}

SmallVector<Value> ChooseKeysOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  RingPieces ring(mesh);
  const int64_t stride = getStride();
  Tensor key = ring.whole(b(getKey())), keyPlaces = b.iota(key.shape().drop_back(), 1);
  Tensor ownSpans = b(getSpans()), positions = keyPlaces;
  if (stride > 1 && ownSpans) {
    Tensor all = ring.whole(ownSpans);
    positions = keyPlaces - sliceAt(all, 2, 0);
    ownSpans = rowsInEntry(all.widened(), b(getPlaces())).to(all.element());
  }
  if (stride > 1) {
    Runs runs(positions, stride);
    Tensor ends = runs.atEnds(keyPlaces);
    key = rowsInEntry(key, ends);
    keyPlaces = select(less(ends.filled(0), ends), ends, ends.filled(runs.count * stride));
  }
  const int64_t keys = key.shape()[1], count = shapeOf(*this)[2];
  const int64_t most = summedScoresAtOnce / (key.shape()[0] * keys);
  auto queries = inChunks(b(getQuery()), 1, most), weights = inChunks(b(getWeights()), 1, most);
  auto places = inChunks(b(getPlaces()), 1, most);
  auto spans = ownSpans ? inChunks(ownSpans, 1, most) : decltype(places)(places.size());
  SmallVector<Tensor> parts;
  for (auto [query, weight, place, span] : llvm::zip_equal(queries, weights, places, spans)) {
    Tensor scores = indexScores(query, key, weight);
    parts.push_back(
        findSteps(countBest(scores, visibleKeys(place, span, keyPlaces), count), count));
  }
  Tensor chosen = concat(parts, 1);
  if (stride == 1)
    return {chosen};
  // All runs of a sample end at the same place in their blocks.
  Tensor starts = ownSpans ? sliceAt(ownSpans, 2, 0) : b(getPlaces()).filled(0);
  Tensor end = chosen * static_cast<double>(stride) +
               remainder(starts + static_cast<double>(stride - 1), stride).alongRows(count);
  return {select(less(chosen, chosen.filled(0)), chosen, end)};
}

} // namespace lfc::graph
