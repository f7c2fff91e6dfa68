// Attention's forward pass, with a running softmax: each query keeps its highest score so far, and
// whatever it has summed is scaled down whenever that rises.

#include "codegen/gpu/plain/AttentionTiles.h"

#include <functional>
#include <limits>

namespace lfc::codegen {

GpuKernel emitAttentionKernel(const KernelSite &site, const AttentionProblem &problem) {
  AttentionSizes sizes(problem);
  KernelBuilder kernel(site, problem.operands(),
                       AttentionTiles::queryBlockCount(sizes, sizes.values), tileThreads);
  AttentionTiles tiles(site, kernel, problem);
  AttentionTiles::QueryBlock own = tiles.queryBlock(sizes.values);

  // Starting from a finite number, a query that has seen no key yet never meets inf - inf.
  Exprs highest(scoresPerSide, std::numeric_limits<float>::lowest());
  Exprs totals(scoresPerSide, 0.0F); // of this thread's keys alone
  Tile sums(own.queries, own.slice);
  llvm::SmallVector<Exprs *> carried = {&highest, &totals, &sums.values};
  tiles.forEachKeyTile(own.queries, carried, [&](TileAxis keys) {
    Tile weights = tiles.scores(own.head, own.queries, keys);
    Tile kept = tiles.dropoutFactors(own.head, own.queries, keys);
    for (int64_t i = 0; i < scoresPerSide; ++i) {
      Expr peak = highest[i];
      for (int64_t j = 0; j < scoresPerSide; ++j)
        peak = max(peak, weights(i, j));
      peak = kernel.reduceLanes(peak, tileSide, max);
      Expr decay = fastExp(highest[i] - peak);
      highest[i] = peak;
      totals[i] = totals[i] * decay;
      for (int64_t column = 0; column < sizes.values.count; ++column)
        sums(i, column) = sums(i, column) * decay;
      for (int64_t j = 0; j < scoresPerSide; ++j) {
        Expr weight = fastExp(weights(i, j) - peak);
        totals[i] = totals[i] + weight;
        weights(i, j) = weight * kept(i, j);
      }
    }
    tiles.addWeighted(sums, weights, tiles.v.at(own.batch, own.kvHead));
  });

  for (int64_t i = 0; i < scoresPerSide; ++i) {
    Expr total = kernel.reduceLanes(totals[i], tileSide, std::plus<>());
    Expr inverse = select(total == 0.0F, 0.0F, 1.0F / total); // a query may see no key
    for (int64_t column = 0; column < sizes.values.count; ++column)
      sums(i, column) = sums(i, column) * inverse;
    Expr query = own.queries[i];
    kernel.when((query < sizes.sequence) & (own.slice[0] == 0), [&] {
      kernel.store(tiles.arguments.lse, tiles.lseIndex(own.head, query),
                   highest[i] + naturalLog(total));
    });
  }
  storeTile(kernel, sums, tiles.out.at(own.batch, own.head));
  return kernel.kernel();
}

} // namespace lfc::codegen
