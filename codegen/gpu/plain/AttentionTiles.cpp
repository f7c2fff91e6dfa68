#include "codegen/gpu/plain/AttentionTiles.h"

#include "codegen/Philox.h"

#include <bit>
#include <limits>
#include <numbers>

using namespace mlir;

namespace lfc::codegen {
namespace {

/// With this many, the gradients of a key and of a value together take 64 registers.
constexpr int64_t maxSliceCount = 8;
constexpr int64_t wordsPerDraw = 4;
static_assert(scoresPerSide == wordsPerDraw);

/// A `RandomState`, as i32.
enum RandomWord { KeyLow, KeyHigh, Step, FirstSequence, UsedWords, AllWords = 8 };
constexpr int64_t originWords = 4;
/// Of a token's span, if that has so many.
constexpr int numberWord = 2;

} // namespace

HeadSlicing::HeadSlicing(int64_t size)
    : size(size), slices(ceilDiv(size, maxSliceCount * tileSide)),
      count(ceilDiv(size, slices * tileSide)) {}

AttentionSizes::AttentionSizes(const AttentionProblem &problem)
    : batch(problem.q.getDimSize(0)), sequence(problem.q.getDimSize(1)),
      heads(problem.q.getDimSize(2)), kvHeads(problem.k.getDimSize(2)), group(heads / kvHeads),
      sequenceTiles(ceilDiv(sequence, scoreExtent)), keys(problem.k.getDimSize(3)),
      values(problem.v.getDimSize(3)) {}

Matrix HeadTensor::at(Expr batch, Expr head) const {
  SmallVector<int64_t> strides = stridesOf(type);
  Expr origin = batch * strides[0] + head * strides[2];
  return {array, origin, type.getDimSize(1), type.getDimSize(3), strides[1], 1};
}

SmallVector<MemRefType> forwardOperands(const AttentionProblem &problem) {
  Builder types(problem.q.getContext());
  AttentionSizes sizes(problem);
  SmallVector<MemRefType> operands = {problem.q, problem.k, problem.v};
  if (problem.dropout != 0)
    operands.push_back(MemRefType::get({AllWords}, types.getI32Type()));
  if (problem.wholeLength != 0)
    operands.push_back(
        MemRefType::get({(problem.cached ? sizes.batch : 1) * originWords}, types.getI32Type()));
  if (problem.packed)
    operands.push_back(MemRefType::get(
        {sizes.batch, std::max(problem.wholeLength, sizes.sequence), problem.spanWords},
        types.getI32Type()));
  operands.push_back(problem.out);
  operands.push_back(
      MemRefType::get({sizes.batch, sizes.heads, sizes.sequence}, types.getF32Type()));
  return operands;
}

AttentionTiles::AttentionTiles(KernelBuilder &kernel, const AttentionProblem &problem)
    : sizes(problem), q{kernel.nextArgument(), problem.q}, k{kernel.nextArgument(), problem.k},
      v{kernel.nextArgument(), problem.v}, kernel(kernel), problem(problem) {
  if (problem.dropout != 0) {
    Value state = kernel.nextArgument();
    for (int word = 0; word < UsedWords; ++word)
      random.push_back(kernel.load(state, word));
  }
  places = isBlock() ? kernel.nextArgument() : Value();
  auto place = [&](int word) {
    return places ? toIndex(kernel.load(places, word)) : kernel.constant(0);
  };
  origin = {place(0), place(1), place(2), place(3)};
  if (problem.packed)
    spans = kernel.nextArgument();
  out = {kernel.nextArgument(), problem.out};
  lse = kernel.nextArgument();
}

/// 25.5 KiB whatever the sizes.
void AttentionTiles::declareStaging() {
  if (tileStaging)
    return;
  Type f32 = kernel.ops().getF32Type();
  int64_t widest = std::max(sizes.keys.count, sizes.values.count);
  tileStaging = kernel.sharedArray(stagingSize(scoreExtent, scoresPerSide), f32);
  panelStaging = kernel.sharedArray(
      std::max(2 * stagingSize(panelDepth, scoresPerSide), stagingSize(panelDepth, widest)), f32);
}

//===-- Who does what --===//

int64_t AttentionTiles::queryBlockCount(const AttentionSizes &sizes, const HeadSlicing &slicing) {
  return sizes.sequenceTiles * sizes.batch * sizes.heads * slicing.slices;
}

AttentionTiles::QueryBlock AttentionTiles::queryBlock(const HeadSlicing &slicing) {
  auto [turn, batch, head, slice] =
      delinearize(kernel.block(), {sizes.sequenceTiles, sizes.batch, sizes.heads, slicing.slices});
  if (problem.cached)
    origin.query = toIndex(kernel.load(places, batch * originWords + 2));
  // Late queries see the most keys, so they start first.
  Expr firstQuery = (sizes.sequenceTiles - 1 - turn) * scoreExtent;
  return {batch, head, head / sizes.group, tileRows(kernel, firstQuery, scoresPerSide),
          sliceColumns(slicing, slice)};
}

TileAxis AttentionTiles::sliceColumns(const HeadSlicing &slicing, Expr slice) {
  return tileColumns(kernel, slice * (slicing.count * tileSide), slicing.count);
}

Expr AttentionTiles::spanWord(Expr batch, Expr token, Expr ownOrigin, int word) {
  Expr place = min(token, sizes.sequence - 1) + ownOrigin;
  Expr entry = batch * std::max(problem.wholeLength, sizes.sequence) + place;
  return toIndex(kernel.load(spans, entry * problem.spanWords + word));
}

void AttentionTiles::keepToSamples(Reach &reach, Expr batch, Expr first, Expr last, Expr ownOrigin,
                                   Expr otherOrigin) {
  if (!spans)
    return;
  auto bound = [&](Expr token, int side) {
    return countBefore(spanWord(batch, token, ownOrigin, side), otherOrigin);
  };
  reach = {max(bound(first, 0), reach.begin), min(bound(last, 1), reach.end)};
}

void AttentionTiles::forEachKeyTile(Expr batch, const TileAxis &queries,
                                    ArrayRef<Exprs *> variables,
                                    function_ref<void(TileAxis)> body) {
  Expr firstQuery = queries.start + origin.query;
  Reach keys{kernel.constant(0), problem.k.getDimSize(1)};
  if (problem.window != 0)
    keys.begin = countBefore(firstQuery, origin.key + (problem.window - 1));
  if (problem.causal)
    keys.end = min(countBefore(firstQuery + scoreExtent, origin.key), keys.end);
  keepToSamples(keys, batch, queries.start, queries.start + (scoreExtent - 1), origin.query,
                origin.key);
  kernel.loop(keys.begin / scoreExtent * scoreExtent, keys.end, scoreExtent, variables,
              [&](Expr first) { body(tileColumns(kernel, first, scoresPerSide)); });
}

void AttentionTiles::forEachQueryTile(Expr batch, const TileAxis &keys, ArrayRef<Exprs *> variables,
                                      function_ref<void(TileAxis)> body) {
  Expr firstKey = keys.start + origin.key;
  Reach queries{kernel.constant(0), sizes.sequence};
  if (problem.causal)
    queries.begin = countBefore(firstKey, origin.query);
  if (problem.window != 0)
    queries.end =
        min(countBefore(firstKey + (scoreExtent - 1) + problem.window, origin.query), queries.end);
  keepToSamples(queries, batch, keys.start, keys.start + (scoreExtent - 1), origin.key,
                origin.query);
  kernel.loop(queries.begin / scoreExtent * scoreExtent, queries.end, scoreExtent, variables,
              [&](Expr first) { body(tileRows(kernel, first, scoresPerSide)); });
}

Expr AttentionTiles::lseIndex(Expr batch, Expr head, Expr query) const {
  return (batch * sizes.heads + head) * sizes.sequence + query;
}

//===-- Matmuls --===//

Tile AttentionTiles::dotProducts(const Matrix &a, const Matrix &b, const TileAxis &queries,
                                 const TileAxis &keys) {
  declareStaging();
  Tile dots(queries, keys);
  multiplyMatrices(kernel, dots, a, b.transposed(), panelStaging);
  return dots;
}

void AttentionTiles::addWeighted(Tile &sums, const Tile &weights, const Matrix &values) {
  declareStaging();
  multiplyTile(kernel, sums, weights, values, tileStaging, panelStaging);
}

Expr AttentionTiles::slopeOf(Expr head) {
  auto power =
      static_cast<int64_t>(std::bit_floor<uint64_t>(isBlock() ? problem.wholeHeads : sizes.heads));
  Expr own = head + origin.head;
  Expr halfSteps = select(own < power, own * 2 + 2, own * 2 + 1 - 2 * power);
  return fastExp(toReal(halfSteps) * (-4 * std::numbers::ln2_v<float> / static_cast<float>(power)));
}

Tile AttentionTiles::scores(Expr batch, Expr head, const TileAxis &queries, const TileAxis &keys,
                            Tile *derivatives) {
  Tile tile = dotProducts(q.at(batch, head), k.at(batch, head / sizes.group), queries, keys);
  Expr slope = problem.alibi ? slopeOf(head) : 0.0F;
  for (int64_t i = 0; i < scoresPerSide; ++i) {
    Expr query = queries[i];
    Expr next = query + origin.query + 1;
    Reach seen{problem.window != 0 ? countBefore(next, origin.key + problem.window) : 0,
               problem.k.getDimSize(1)};
    if (problem.causal)
      seen.end = isBlock() ? min(countBefore(next, origin.key), seen.end) : next;
    keepToSamples(seen, batch, query, query, origin.query, origin.key);
    Expr end = select(query < sizes.sequence, seen.end, 0);
    for (int64_t j = 0; j < scoresPerSide; ++j) {
      Expr key = keys[j], score = tile(i, j) * problem.scale, derivative = problem.scale;
      if (problem.softcap != 0) {
        Expr share = hyperbolicTangent(score * (1 / problem.softcap));
        score = share * problem.softcap;
        derivative = (1.0F - share * share) * problem.scale;
      }
      if (problem.alibi)
        score = multiplyAdd(slope, toReal(key + origin.key) - toReal(query + origin.query), score);
      if (derivatives)
        (*derivatives)(i, j) = derivative;
      tile(i, j) =
          select((seen.begin <= key) & (key < end), score, -std::numeric_limits<float>::infinity());
    }
  }
  return tile;
}

//===-- Dropout --===//

Exprs AttentionTiles::uniformsAt(Expr counter) {
  auto value = [&](Expr word) { return word.emit(kernel, kernel.ops().getI32Type()); };
  std::array<Value, 4> words = emitPhilox(
      kernel.ops(), kernel.location(),
      {value(toWord(counter)), value(toWord(counter >> 32)), value(random[Step]), value(0)},
      {value(random[KeyLow]), value(random[KeyHigh])});
  Exprs uniforms;
  for (Value word : words)
    uniforms.emplace_back(kernel, emitUniform(kernel.ops(), kernel.location(), word));
  return uniforms;
}

/// The numbers of four elements in a row, of which the first is a multiple of four in its block.
Exprs AttentionTiles::uniformsFrom(Expr element) {
  Exprs uniforms = uniformsAt(element / wordsPerDraw);
  if (sizes.sequence % wordsPerDraw == 0 && !isBlock() && !hasNumbers())
    return uniforms;
  // Blocks, and sequences of this length, may start anywhere in a draw, so the four may straddle
  // two.
  Expr skipped = element % wordsPerDraw;
  auto straddle = [&] {
    Exprs drawn = uniforms;
    drawn.append(uniformsAt((element + wordsPerDraw) / wordsPerDraw));
    for (int64_t shift = 1; shift < wordsPerDraw; ++shift)
      for (int64_t j = 0; j < wordsPerDraw; ++j)
        uniforms[j] = select(skipped == shift, drawn[j + shift], uniforms[j]);
  };
  kernel.when(skipped != 0, straddle, {&uniforms});
  return uniforms;
}

Tile AttentionTiles::dropoutFactors(Expr batch, Expr head, const TileAxis &queries,
                                    const TileAxis &keys) {
  Tile factors(queries, keys);
  if (random.empty()) {
    llvm::fill(factors.values, 1.0F);
    return factors;
  }
  int64_t heads = isBlock() ? problem.wholeHeads : sizes.heads;
  int64_t length = isBlock() ? problem.wholeLength : sizes.sequence;
  Expr globalHead =
      (batch + origin.sequence + toIndex(random[FirstSequence])) * heads + head + origin.head;
  for (int64_t i = 0; i < scoresPerSide; ++i) {
    Expr query = queries[i] + origin.query;
    Expr first = (globalHead * length + query) * length; // the element of the row's first key
    if (hasNumbers()) {
      int64_t longest = problem.longest;
      Expr number = spanWord(batch, queries[i], origin.query, numberWord);
      Expr place = number % longest;
      first = ((number / longest * heads + head + origin.head) * longest + place) * longest +
              place - query;
    }
    Exprs uniforms = uniformsFrom(first + keys[0] + origin.key);
    for (int64_t j = 0; j < scoresPerSide; ++j)
      factors(i, j) = select(uniforms[j] < problem.dropout, 0.0F, 1 / (1 - problem.dropout));
  }
  return factors;
}

} // namespace lfc::codegen
