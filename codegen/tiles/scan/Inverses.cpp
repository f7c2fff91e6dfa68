// A delta rule's triangular system within each chunk: T = (I + beta A)^-1, where A has the decayed
// scores of each key with the earlier ones. A thread finds one column by forward substitution in
// f32, so nothing large cancels where keys repeat. For the gradient it also leaves the queries'
// decayed scores, P.

#include "codegen/tiles/scan/Channels.h"
#include "codegen/tiles/scan/ScanKernels.h"

namespace lfc::codegen::scan {
namespace {

/// `lower` is L = -beta A, and T - I = L + L (T - I). Written so, no thread holds a column of I.
void substitute(ChunkKernel &k, const SharedTile &lower, Expr item) {
  constexpr int64_t run = 4;
  const Section &inverses = k.plan.inverses;
  Exprs column;
  for (int64_t row = 0; row < k.plan.tokens; ++row) {
    Expr sum = k.loadRun(lower, k.constant(row), k.thread(), 1).front();
    for (int64_t first = 0; first < row; first += run) {
      Exprs weights = k.loadRun(lower, k.constant(row), k.constant(first), run);
      for (int64_t earlier = first; earlier < std::min(row, first + run); ++earlier)
        sum = multiplyAdd(weights[earlier - first], column[earlier], sum);
    }
    column.push_back(sum);
    k.arrayOf(inverses).store({item + inverses.first, row, k.thread()}, sum);
  }
  k.arrayOf(inverses).store({item + inverses.first, k.thread(), k.thread()}, k.constant(1.0F));
}

} // namespace

GpuKernel emitInverses(const KernelSite &site, const Plan &plan) {
  const Blocks &blocks = plan.ofInverses;
  ChunkKernel k(site, "_inverses", plan, blocks.count, plan.chunkWarps);
  auto coordinates = delinearize(k.block(), {plan.batch, plan.chunks, plan.heads / blocks.heads});
  ChunkKernel::Chunk chunk{coordinates[0], coordinates[1]};
  Expr firstHead = coordinates[2] * blocks.heads, group = firstHead / plan.headsInGroup;
  const Layout layout = k.sumsLayout(plan.tokens, plan.tokens);
  mlir::Type f32 = k.ops().getF32Type();

  RegisterTile ofKeys(layout, 0.0F), ofQueries = ofKeys;
  auto findScores = [&] {
    ChunkKernel::Scope scope(k);
    SharedTile keys = k.shared(plan.tokens, blocks.columns);
    SharedTile queries = k.shared(plan.tokens, blocks.columns);
    for (int64_t column = 0; column < plan.stateSize; column += blocks.columns) {
      k.copy(k.rowsOf(k.at.key, chunk, group, column), keys);
      if (plan.isGradient())
        k.copy(k.rowsOf(k.at.query, chunk, group, column), queries);
      k.awaitCopies();
      k.multiply(ofKeys, keys, keys.transposed());
      if (plan.isGradient())
        k.multiply(ofQueries, queries, keys.transposed());
      k.barrier();
    }
  };

  k.unlessPadding(chunk, [&] {
    if (plan.decaysByChannel())
      findChannelScores(k, chunk, firstHead, ofKeys, ofQueries);
    else
      findScores();
    tiles::Pipeline pipeline(k, blocks.stages);
    ChunkDecays decays(k, pipeline, ScanDirection::Forward);
    SharedTile betas = pipeline.add(1, plan.tokens, f32);
    SharedTile lower = k.shared(plan.tokens, plan.tokens, f32);
    auto fetchHead = [&](Expr head, tiles::Fetch &fetch) {
      decays.fetch(fetch, k.itemOf(chunk, head));
      fetch.copy(k.factorOf(k.itemOf(chunk, head), Factor::Beta), betas);
    };
    auto invert = [&](Expr head, const tiles::Stage &stage) {
      Expr item = k.itemOf(chunk, head);
      if (plan.scores.type)
        k.storeCoalesced(decays.weigh(stage, ofQueries, 0, /*stepped=*/false),
                         k.tileOf(plan.scores, item));
      RegisterTile scores = decays.weigh(stage, ofKeys, 0, /*stepped=*/false);
      RegisterTile beta = k.load(stage(betas).transposed(), layout.perRow());
      k.store(k.map(layout,
                    [&](const Element &e) {
                      return select(e.row() == e.column(), 0.0F, scores[e] * (0.0F - beta[e]));
                    }),
              lower);
      k.barrier();
      k.when(k.thread() < plan.tokens, [&] { substitute(k, lower, item); });
    };
    pipeline.run(firstHead, firstHead + blocks.heads, 1, {}, fetchHead, invert);
  });
  return k.kernel();
}

} // namespace lfc::codegen::scan
