#include "codegen/gpu/plain/AttentionTiles.h"

#include <limits>

using namespace mlir;

namespace lfc::codegen {
namespace {

/// With this many, the gradients of a key and of a value together take 64 registers.
constexpr int64_t maxSliceCount = 8;

} // namespace

HeadSlicing::HeadSlicing(int64_t size)
    : size(size), slices(ceilDiv(size, maxSliceCount * tileSide)),
      count(ceilDiv(size, slices * tileSide)) {}

AttentionSizes::AttentionSizes(const AttentionProblem &problem)
    : batch(problem.batch()), sequence(problem.queries()), heads(problem.heads()),
      kvHeads(problem.kvHeads()), group(problem.group()),
      sequenceTiles(ceilDiv(sequence, scoreExtent)), keys(problem.keySize()),
      values(problem.valueSize()) {}

Matrix HeadTensor::at(Expr batch, Expr head) const {
  SmallVector<int64_t> strides = stridesOf(type);
  Expr origin = batch * strides[0] + head * strides[2];
  return {array, origin, type.getDimSize(1), type.getDimSize(3), strides[1], 1};
}

AttentionTiles::AttentionTiles(const KernelSite &site, KernelBuilder &kernel,
                               const AttentionProblem &problem)
    : sizes(problem), arguments(kernel, problem), q{arguments.q, problem.q},
      k{arguments.k, problem.k}, v{arguments.v, problem.v}, out{arguments.out, problem.out},
      kernel(kernel), problem(problem), warpWidth(site.gpu.warpWidth) {}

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
  enter(batch);
  // Late queries see the most keys, so they start first.
  Expr firstQuery = (sizes.sequenceTiles - 1 - turn) * scoreExtent;
  return {batch, head, head / sizes.group, tileRows(kernel, firstQuery, scoresPerSide),
          sliceColumns(slicing, slice)};
}

TileAxis AttentionTiles::sliceColumns(const HeadSlicing &slicing, Expr slice) {
  return tileColumns(kernel, slice * (slicing.count * tileSide), slicing.count);
}

void AttentionTiles::forEachKeyTile(const TileAxis &queries, ArrayRef<Exprs *> variables,
                                    function_ref<void(TileAxis)> body) {
  Reach::Tiles met =
      frame->reachOf(toWord(queries.start), scoreExtent, warpWidth).tilesOf(scoreExtent);
  kernel.loop(0, toIndex(met.count), 1, variables,
              [&](Expr n) { body(tileColumns(kernel, toIndex(met[toWord(n)]), scoresPerSide)); });
}

void AttentionTiles::forEachQueryTile(Expr kvHead, const TileAxis &keys,
                                      ArrayRef<Exprs *> variables,
                                      function_ref<void(Expr, TileAxis)> body) {
  Interval own{toWord(keys.start), toWord(keys.start + scoreExtent)};
  Interval queries = hullWhere(kernel, warpWidth, frame->queries,
                               [&](Expr query) { return Reach(frame->sightOf(query)).meets(own); });
  Expr end = toIndex(queries.end);
  Expr begin =
      select(queries.begin < queries.end, toIndex(queries.begin) / scoreExtent * scoreExtent, end);
  Expr firstHead = kvHead * sizes.group;
  kernel.loop(firstHead, firstHead + sizes.group, 1, variables, [&](Expr head) {
    kernel.loop(begin, end, scoreExtent, variables,
                [&](Expr first) { body(head, tileRows(kernel, first, scoresPerSide)); });
  });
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

//===-- Scores --===//

Tile AttentionTiles::scores(Expr head, const TileAxis &queries, const TileAxis &keys,
                            Tile *derivatives) {
  Tile tile =
      dotProducts(q.at(frame->batch, head), k.at(frame->batch, head / sizes.group), queries, keys);
  InlineCalls modify(kernel, derivatives ? problem.score.withDerivative : problem.score.value);
  head = toWord(head);
  for (int64_t i = 0; i < scoresPerSide; ++i) {
    Sight sight = frame->sightOf(toWord(queries[i]));
    Expr exists = queries[i] < sizes.sequence;
    for (int64_t j = 0; j < scoresPerSide; ++j) {
      Expr key = toWord(keys[j]);
      Exprs score = {tile(i, j) * problem.scale, kernel.constant(1.0F)};
      if (problem.score)
        score = modify(frame->scoreArguments(score[0], head, &sight, key));
      // The score function may give anything for a key that is not seen.
      Expr isSeen = exists & sight.sees(key);
      if (derivatives)
        (*derivatives)(i, j) = select(isSeen, score[1] * problem.scale, 0.0F);
      tile(i, j) = select(isSeen, score[0], -std::numeric_limits<float>::infinity());
    }
  }
  return tile;
}

Tile AttentionTiles::dropoutFactors(Expr head, const TileAxis &queries, const TileAxis &keys) {
  Tile factors(queries, keys);
  llvm::fill(factors.values, 1.0F);
  for (int64_t i = 0; problem.dropout != 0 && i < scoresPerSide; ++i) {
    Expr kept = frame->keptBits(toWord(head), toWord(queries[i]), toWord(keys[0]), scoresPerSide);
    for (int64_t j = 0; j < scoresPerSide; ++j)
      factors(i, j) = select((kept & (1 << j)) != 0, 1 / (1 - problem.dropout), 0.0F);
  }
  return factors;
}

} // namespace lfc::codegen
