#include "codegen/gpu/AttentionTiles.h"

#include "codegen/Philox.h"

#include <limits>

using namespace mlir;

namespace lfc::codegen {
namespace {

/// With this many, the gradients of a key and of a value together take 64 registers.
constexpr int64_t maxSliceCount = 8;
constexpr int64_t wordsPerDraw = 4;
static_assert(scoresPerSide == wordsPerDraw);

/// A `RandomState`, as i32.
enum RandomWord { KeyLow, KeyHigh, Step, FirstRow, UsedWords, AllWords = 8 };

} // namespace

AttentionSizes::AttentionSizes(const AttentionProblem &problem)
    : batch(problem.q.getDimSize(0)), sequence(problem.q.getDimSize(1)),
      heads(problem.q.getDimSize(2)), kvHeads(problem.k.getDimSize(2)),
      headSize(problem.q.getDimSize(3)), group(heads / kvHeads),
      sequenceTiles(ceilDiv(sequence, scoreExtent)),
      slices(ceilDiv(headSize, maxSliceCount * tileSide)),
      sliceCount(ceilDiv(headSize, slices * tileSide)) {}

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
  out = {kernel.nextArgument(), problem.out};
  lse = kernel.nextArgument();
}

/// 25.5 KiB whatever the sizes.
void AttentionTiles::declareStaging() {
  if (tileStaging)
    return;
  Type f32 = kernel.ops().getF32Type();
  tileStaging = kernel.sharedArray(stagingSize(scoreExtent, scoresPerSide), f32);
  panelStaging = kernel.sharedArray(std::max(2 * stagingSize(panelDepth, scoresPerSide),
                                             stagingSize(panelDepth, sizes.sliceCount)),
                                    f32);
}

//===-- Who does what --===//

int64_t AttentionTiles::queryBlockCount(const AttentionSizes &sizes) {
  return sizes.sequenceTiles * sizes.batch * sizes.heads * sizes.slices;
}

AttentionTiles::QueryBlock AttentionTiles::queryBlock() {
  auto [turn, batch, head, slice] =
      delinearize(kernel.block(), {sizes.sequenceTiles, sizes.batch, sizes.heads, sizes.slices});
  // Late queries see the most keys, so they start first.
  Expr firstQuery = (sizes.sequenceTiles - 1 - turn) * scoreExtent;
  return {batch, head, head / sizes.group, tileRows(kernel, firstQuery, scoresPerSide),
          sliceColumns(slice)};
}

TileAxis AttentionTiles::sliceColumns(Expr slice) {
  return tileColumns(kernel, slice * (sizes.sliceCount * tileSide), sizes.sliceCount);
}

void AttentionTiles::forEachKeyTile(const TileAxis &queries, ArrayRef<Exprs *> variables,
                                    function_ref<void(TileAxis)> body) {
  Expr begin = 0;
  if (int64_t reach = problem.window - 1; problem.window != 0)
    begin = (max(queries.start, reach) - reach) / scoreExtent * scoreExtent;
  Expr end = problem.causal ? queries.start + 1 : sizes.sequence;
  kernel.loop(begin, end, scoreExtent, variables,
              [&](Expr first) { body(tileColumns(kernel, first, scoresPerSide)); });
}

void AttentionTiles::forEachQueryTile(const TileAxis &keys, ArrayRef<Exprs *> variables,
                                      function_ref<void(TileAxis)> body) {
  Expr begin = problem.causal ? keys.start : 0;
  Expr end = sizes.sequence;
  if (problem.window != 0)
    end = min(keys.start + (scoreExtent - 1) + problem.window, end);
  kernel.loop(begin, end, scoreExtent, variables,
              [&](Expr first) { body(tileRows(kernel, first, scoresPerSide)); });
}

Expr AttentionTiles::rowIndex(Expr batch, Expr head, Expr query) const {
  return (batch * sizes.heads + head) * sizes.sequence + query;
}

//===-- Products --===//

Tile AttentionTiles::dotProducts(const Matrix &a, const Matrix &b, const TileAxis &queries,
                                 const TileAxis &keys) {
  declareStaging();
  Tile products(queries, keys);
  multiplyMatrices(kernel, products, a, b.transposed(), panelStaging);
  return products;
}

void AttentionTiles::addWeighted(Tile &sums, const Tile &weights, const Matrix &values) {
  declareStaging();
  multiplyTile(kernel, sums, weights, values, tileStaging, panelStaging);
}

Tile AttentionTiles::scores(Expr batch, Expr head, const TileAxis &queries, const TileAxis &keys) {
  Tile tile = dotProducts(q.at(batch, head), k.at(batch, head / sizes.group), queries, keys);
  for (int64_t i = 0; i < scoresPerSide; ++i) {
    Expr query = queries[i];
    // The query sees keys [begin, end).
    Expr end = select(query < sizes.sequence, problem.causal ? query + 1 : sizes.sequence, 0);
    Expr begin = problem.window != 0 ? max(end, problem.window) - problem.window : 0;
    for (int64_t j = 0; j < scoresPerSide; ++j) {
      Expr key = keys[j];
      tile(i, j) = select((begin <= key) & (key < end), tile(i, j) * problem.scale,
                          -std::numeric_limits<float>::infinity());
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

/// The numbers of four elements in a row, of which the first is a multiple of four within its row.
Exprs AttentionTiles::uniformsFrom(Expr element) {
  Exprs drawn = uniformsAt(element / wordsPerDraw);
  if (sizes.sequence % wordsPerDraw == 0)
    return drawn;
  // Rows of this length start anywhere in a draw, so the four may straddle two.
  drawn.append(uniformsAt(element / wordsPerDraw + 1));
  Expr skipped = element % wordsPerDraw;
  Exprs uniforms(drawn.begin(), drawn.begin() + wordsPerDraw);
  for (int64_t shift = 1; shift < wordsPerDraw; ++shift)
    for (int64_t j = 0; j < wordsPerDraw; ++j)
      uniforms[j] = select(skipped == shift, drawn[j + shift], uniforms[j]);
  return uniforms;
}

Tile AttentionTiles::dropoutFactors(Expr batch, Expr head, const TileAxis &queries,
                                    const TileAxis &keys) {
  Tile factors(queries, keys);
  if (random.empty()) {
    llvm::fill(factors.values, 1.0F);
    return factors;
  }
  Expr globalBatch = batch + toIndex(random[FirstRow]);
  for (int64_t i = 0; i < scoresPerSide; ++i) {
    Exprs uniforms =
        uniformsFrom(rowIndex(globalBatch, head, queries[i]) * sizes.sequence + keys[0]);
    for (int64_t j = 0; j < scoresPerSide; ++j)
      factors(i, j) = select(uniforms[j] < problem.dropout, 0.0F, 1 / (1 - problem.dropout));
  }
  return factors;
}

} // namespace lfc::codegen
