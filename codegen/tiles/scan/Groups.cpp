// The gradient of a chunk's queries, or its keys, summed over some heads of their group:
//
//   d_query = (d_output value^T x decays x step) key   + from start x d_output state
//   d_key   = (value d_output^T x decays x step) query + step x to end x value d_state
//
// Each head's part is kept apart until it is complete, since its product with the query, or key, is
// the sum of that token's terms in the decay's gradient.
//
// A delta rule's keys read the state too. For them it is the same with -d_value for d_output and
// the key for the query, but that a key does not read its own update, and d_state has their part
// already. Beta's gradient is d_value . update / beta^2, which lies on that masked diagonal.

#include "codegen/tiles/scan/ChunkKernel.h"
#include "codegen/tiles/scan/ScanKernels.h"

namespace lfc::codegen::scan {

GpuKernel emitGroups(const KernelSite &site, const Plan &plan, ScanDirection direction,
                     Reader reader) {
  const bool isForward = direction == ScanDirection::Forward, isOfKeys = reader == Reader::Key;
  const bool readsState = isForward || !isOfKeys, givesQueries = isForward && !isOfKeys;
  const Blocks &blocks = plan.ofGroups;
  const char *suffix = isOfKeys ? (isForward ? "_d_later_keys" : "_d_earlier_keys")
                                : (isForward ? "_d_queries" : "_d_keys");
  ChunkKernel k(site, suffix, plan, blocks.count, plan.chunkWarps);
  const int64_t shares = plan.sharesOf(blocks), slices = plan.slicesOf(blocks);
  auto coordinates = delinearize(k.block(), {plan.batch, plan.chunks, plan.groups, shares, slices});
  ChunkKernel::Chunk chunk{coordinates[0], coordinates[1]};
  Expr group = coordinates[2], share = coordinates[3], slice = coordinates[4];
  Expr column = slice * blocks.columns, firstHead = (group * shares + share) * blocks.heads;
  Layout layout = k.sumsLayout(plan.tokens, blocks.columns);
  const StridedArray &readers = isOfKeys ? k.at.key : k.at.query;

  SharedTile partners = k.shared(plan.tokens, blocks.columns);
  tiles::Pipeline pipeline(k, blocks.stages);
  SharedTile own = pipeline.add(plan.tokens, plan.rows),
             other = pipeline.add(plan.tokens, plan.rows);
  SharedTile state = readsState ? pipeline.add(plan.rows, blocks.columns) : SharedTile();
  ChunkDecays decays(k, pipeline, direction);

  auto fetchHead = [&](Expr head, tiles::Fetch &fetch) {
    Expr item = k.itemOf(chunk, head);
    fetch.copy(k.rowsOf(isOfKeys ? k.at.dValue : k.at.output, chunk, head),
               isForward ? own : other);
    fetch.copy(k.updatesOf(chunk, head), isForward ? other : own);
    if (readsState)
      fetch.copy(k.tileOf(isForward ? plan.states : plan.dStates, item, 0, column), state);
    decays.fetch(fetch, item);
  };

  // From the cache, for each head anew: neither registers nor shared memory have room for it. An
  // address that goes by the head keeps the load in the loop.
  auto dotWithPrimal = [&](const RegisterTile &sums, Expr head) {
    return k.dotRows(sums, k.load(k.rowsOf(isForward ? readers : k.at.key, chunk,
                                           head / plan.headsInGroup, column),
                                  layout));
  };

  RegisterTile total(layout, 0.0F);
  auto addHead = [&](Expr head, const tiles::Stage &stage) {
    RegisterTile sums(layout, 0.0F), diagonal = ChunkKernel::partialSums(layout);
    if (readsState) {
      k.multiply(sums, stage(own), stage(state));
      RegisterTile edge = decays.toEdge(stage, layout);
      if (!isForward) {
        RegisterTile step = decays.steps(stage, layout);
        edge = k.map(edge.layout, [&](const Element &e) { return edge[e] * step[e]; });
      }
      sums = k.map(layout, [&](const Element &e) { return sums[e] * edge[e]; });
      if (plan.isDelta && !isForward)
        k.storeRows(dotWithPrimal(sums, head), plan.leaving, k.itemOf(chunk, head), slice);
    }
    for (int64_t first = 0; first < plan.tokens; first += plan.span) {
      RegisterTile products(k.sumsLayout(plan.tokens, plan.span), 0.0F);
      k.multiply(products, stage(own),
                 stage(other).slice({first, 0}, plan.span, plan.rows).transposed());
      if (isOfKeys)
        k.forEach(products.layout, [&](const Element &e) {
          Expr isOwn = e.row() == e.column() + first;
          diagonal[e] = select(isOwn, products[e], diagonal[e]);
          products[e] = select(isOwn, 0.0F, products[e]);
        });
      k.multiply(sums, decays.weigh(stage, products, first, /*stepped=*/true),
                 partners.slice({first, 0}, plan.span, blocks.columns));
    }
    if (isOfKeys)
      sums = k.map(layout, [&](const Element &e) { return 0.0F - sums[e]; });
    if (isOfKeys && isForward)
      k.storeBetaGradient(k.sumRows(diagonal), chunk, head, slice);
    k.storeRows(dotWithPrimal(sums, head), isForward ? plan.asLater : plan.asEarlier,
                k.itemOf(chunk, head), slice + (isOfKeys ? slices : 0));
    total = k.map(layout, [&](const Element &e) { return total[e] + sums[e]; });
  };

  k.unlessPadding(chunk, [&] {
    k.copy(k.rowsOf(isForward ? k.at.key : readers, chunk, group, column), partners);
    pipeline.run(firstHead, firstHead + blocks.heads, 1, {&total.values}, fetchHead, addHead);
    const Section &parts = givesQueries ? plan.dQueries : plan.dKeys;
    const int64_t earlierParts = !isOfKeys ? 0 : isForward ? shares : 2 * shares;
    Expr part = ((share + earlierParts) * plan.batch + chunk.sequence) * plan.groups + group;
    k.store(total, parts.type
                       ? k.tileOf(parts, part, k.firstTokenOf(chunk), column)
                       : k.rowsOf(givesQueries ? k.at.dQuery : k.at.dKey, chunk, group, column));
  });
  return k.kernel();
}

GpuKernel emitSumOfShares(const KernelSite &site, const Plan &plan) {
  constexpr int64_t width = 4;
  int64_t matrices = plan.batch * plan.groups, runs = plan.stateSize / width;
  int64_t warps = ceilDiv(256, site.gpu.warpWidth), threads = warps * site.gpu.warpWidth;
  ChunkKernel k(site, "_shares", plan, ceilDiv(matrices * plan.length * runs, threads), warps);
  auto coordinates = delinearize(k.block() * threads + k.thread(), {matrices, plan.length, runs});
  Expr matrix = coordinates[0], token = coordinates[1], column = coordinates[2] * width;
  auto sum = [&](const Section &parts, const StridedArray &to) {
    if (!parts.type)
      return;
    StridedArray from = k.arrayOf(parts);
    Exprs sums(width, 0.0F);
    k.loop(0, (parts.type.getDimSize(0) - parts.first) / matrices, 1, {&sums}, [&](Expr share) {
      Expr index = from.indexOf({share * matrices + matrix + parts.first, token, column});
      Exprs terms = k.loadAligned(from.array, index, width);
      for (auto [total, term] : llvm::zip_equal(sums, terms))
        total = total + term;
    });
    k.storeAligned(to.array,
                   to.indexOf({matrix / plan.groups, token, matrix % plan.groups, column}), sums);
  };
  k.when((matrix < matrices) & (token < k.at.realTokens), [&] {
    sum(plan.dQueries, k.at.dQuery);
    sum(plan.dKeys, k.at.dKey);
  });
  return k.kernel();
}

} // namespace lfc::codegen::scan
