// Attention's backward pass. With p = exp(scores - lse), and m for dropout's factors:
//
//   delta = rowsum(d_out * out)        ds = scale * p * (m * (d_out v^T) - delta)
//   dv = (m * p)^T d_out               dk = ds^T q               dq = ds k
//
// `scale` includes the score function's derivative.
//
// dk and dv sum over queries and dq over keys. So that no sum is shared between blocks, two kernels
// each work out ds for themselves, after a first that leaves delta in the scratch tensor.

#include "codegen/gpu/plain/AttentionTiles.h"

#include <functional>
#include <limits>

using namespace mlir;

namespace lfc::codegen {
namespace {

SmallVector<MemRefType> gradOperands(const AttentionGradProblem &problem) {
  SmallVector<MemRefType> operands = problem.operands();
  operands.push_back(problem.forward.operands().back());
  return operands;
}

/// One of the three kernels, with its arguments.
struct GradKernel {
  GradKernel(const KernelSite &site, StringRef suffix, const AttentionGradProblem &problem,
             int64_t blocks)
      : kernel({site.module, site.location, site.name + suffix.str(), site.gpu},
               gradOperands(problem), blocks, tileThreads),
        tiles(site, kernel, problem.forward), dOut{kernel.nextArgument(), problem.dOut},
        dq{kernel.nextArgument(), problem.dq}, dk{kernel.nextArgument(), problem.dk},
        dv{kernel.nextArgument(), problem.dv}, delta(kernel.nextArgument()) {}

  /// m * p and ds, for one tile.
  std::pair<Tile, Tile> weightsAndGradients(Expr batch, Expr head, const TileAxis &queries,
                                            const TileAxis &keys) {
    Tile derivatives(queries, keys);
    Tile weights = tiles.scores(head, queries, keys, &derivatives);
    Tile gradients = tiles.dotProducts(dOut.at(batch, head),
                                       tiles.v.at(batch, head / tiles.sizes.group), queries, keys);
    Tile kept = tiles.dropoutFactors(head, queries, keys);
    for (int64_t i = 0; i < scoresPerSide; ++i) {
      Expr row = tiles.lseIndex(head, min(queries[i], tiles.sizes.sequence - 1));
      Expr rowLse =
          max(kernel.load(tiles.arguments.lse, row), std::numeric_limits<float>::lowest());
      Expr rowDelta = kernel.load(delta, row);
      for (int64_t j = 0; j < scoresPerSide; ++j) {
        Expr probability = fastExp(weights(i, j) - rowLse);
        weights(i, j) = probability * kept(i, j);
        gradients(i, j) =
            (gradients(i, j) * kept(i, j) - rowDelta) * probability * derivatives(i, j);
      }
    }
    return {weights, gradients};
  }

  KernelBuilder kernel;
  AttentionTiles tiles;
  HeadTensor dOut, dq, dk, dv;
  Value delta;
};

/// `tileSide` lanes for each row.
GpuKernel emitDelta(const KernelSite &site, const AttentionGradProblem &problem) {
  AttentionSizes sizes(problem.forward);
  int64_t rows = sizes.batch * sizes.heads * sizes.sequence;
  GradKernel grad(site, "_delta", problem, ceilDiv(rows, tileSide));
  KernelBuilder &kernel = grad.kernel;
  Expr row = kernel.block() * tileSide + kernel.thread() / tileSide;
  Expr lane = kernel.thread() % tileSide;
  auto [batch, head, query] =
      delinearize(min(row, rows - 1), {sizes.batch, sizes.heads, sizes.sequence});
  Expr outRow = grad.tiles.out.at(batch, head).indexOf(query, kernel.constant(0));
  Expr dOutRow = grad.dOut.at(batch, head).indexOf(query, kernel.constant(0));

  Exprs sum = {0.0F};
  kernel.loop(lane, sizes.values.size, tileSide, {&sum}, [&](Expr column) {
    Expr value = widen(kernel.load(grad.tiles.out.array, outRow + column));
    sum[0] = multiplyAdd(value, widen(kernel.load(grad.dOut.array, dOutRow + column)), sum[0]);
  });
  Expr total = kernel.reduceLanes(sum[0], tileSide, std::plus<>());
  kernel.when((row < rows) & (lane == 0), [&] { kernel.store(grad.delta, row, total); });
  return kernel.kernel();
}

GpuKernel emitKeysAndValues(const KernelSite &site, const AttentionGradProblem &problem) {
  AttentionSizes sizes(problem.forward);
  GradKernel grad(site, "_dkv", problem,
                  sizes.sequenceTiles * sizes.batch * sizes.kvHeads * sizes.keys.slices);
  KernelBuilder &kernel = grad.kernel;
  AttentionTiles &tiles = grad.tiles;
  auto [keyTile, batch, kvHead, slice] = delinearize(
      kernel.block(), {sizes.sequenceTiles, sizes.batch, sizes.kvHeads, sizes.keys.slices});
  tiles.enter(batch);
  // The keys are a score tile's columns, and the results' rows.
  TileAxis keys = tileColumns(kernel, keyTile * scoreExtent, scoresPerSide);
  Tile dk{tileRows(kernel, keys.start, scoresPerSide), tiles.sliceColumns(sizes.keys, slice)};
  Tile dv = dk;
  // Narrower values are sliced as the keys are, so the last slices may have none of them.
  Expr hasValues = dv.columns.start < sizes.values.size;

  tiles.forEachQueryTile(kvHead, keys, {&dk.values, &dv.values}, [&](Expr head, TileAxis queries) {
    auto [weights, gradients] = grad.weightsAndGradients(batch, head, queries, keys);
    kernel.when(hasValues,
                [&] { tiles.addWeighted(dv, weights.transposed(), grad.dOut.at(batch, head)); },
                {&dv.values});
    tiles.addWeighted(dk, gradients.transposed(), tiles.q.at(batch, head));
  });
  storeTile(kernel, dk, grad.dk.at(batch, kvHead));
  kernel.when(hasValues, [&] { storeTile(kernel, dv, grad.dv.at(batch, kvHead)); });
  return kernel.kernel();
}

GpuKernel emitQueries(const KernelSite &site, const AttentionGradProblem &problem) {
  AttentionSizes sizes(problem.forward);
  GradKernel grad(site, "_dq", problem, AttentionTiles::queryBlockCount(sizes, sizes.keys));
  AttentionTiles &tiles = grad.tiles;
  AttentionTiles::QueryBlock own = tiles.queryBlock(sizes.keys);
  Tile dq(own.queries, own.slice);
  tiles.forEachKeyTile(own.queries, {&dq.values}, [&](TileAxis keys) {
    Tile gradients = grad.weightsAndGradients(own.batch, own.head, own.queries, keys).second;
    tiles.addWeighted(dq, gradients, tiles.k.at(own.batch, own.kvHead));
  });
  storeTile(grad.kernel, dq, grad.dq.at(own.batch, own.head));
  return grad.kernel.kernel();
}

} // namespace

SmallVector<GpuKernel> emitAttentionGradKernels(const KernelSite &site,
                                                const AttentionGradProblem &problem) {
  return {emitDelta(site, problem), emitKeysAndValues(site, problem), emitQueries(site, problem)};
}

} // namespace lfc::codegen
