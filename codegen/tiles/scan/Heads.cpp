// A chunk's output, or its value's gradient, for some heads of one group. Their queries and keys
// are the same, so the scores are computed once, and stay in registers.
//
// The names are those of the forward direction. Backward, the rows are the earlier tokens: their
// keys stand for the queries, and d_output and d_state for the value and the state.

#include "codegen/tiles/scan/ChunkKernel.h"
#include "codegen/tiles/scan/ScanKernels.h"

namespace lfc::codegen::scan {
namespace {

class HeadsKernel {
public:
  HeadsKernel(const KernelSite &site, const Plan &plan, ScanDirection direction)
      : plan(plan), blocks(plan.ofHeads), direction(direction),
        isForward(direction == ScanDirection::Forward),
        k(site, isForward ? "_outputs" : "_d_values", plan, blocks.count, plan.chunkWarps),
        layout(k.sumsLayout(plan.tokens, std::min(plan.rows, panel))) {
    auto [sequence, number, share] =
        delinearize(k.block(), {plan.batch, plan.chunks, plan.heads / blocks.heads});
    chunk = {sequence, number};
    firstHead = share * blocks.heads;
  }

  GpuKernel emit() {
    k.unlessPadding(chunk, [&] {
      findScores();
      sweepHeads();
    });
    return k.kernel();
  }

private:
  void findScores() {
    if (k.limits.hasWarpgroups)
      sharedQueries = k.shared(plan.tokens, plan.columns);
    ChunkKernel::Scope scope(k);
    SharedTile own = sharedQueries ? SharedTile() : k.shared(plan.tokens, blocks.columns);
    SharedTile other = k.shared(plan.tokens, blocks.columns);
    Expr group = firstHead / plan.headsInGroup;
    scores.assign(plan.tokens / plan.span, {k.sumsLayout(plan.tokens, plan.span), 0.0F});
    for (int64_t column = 0; column < plan.stateSize; column += blocks.columns) {
      if (sharedQueries)
        own = querySlice(column);
      k.copy(k.rowsOf(isForward ? k.at.query : k.at.key, chunk, group, column), own);
      k.copy(k.rowsOf(isForward ? k.at.key : k.at.query, chunk, group, column), other);
      k.awaitCopies();
      if (!sharedQueries)
        queries.push_back(k.operand(own, layout));
      for (auto [part, sums] : llvm::enumerate(scores))
        k.multiply(sums, own, spanOf(other, part).transposed());
      k.barrier();
    }
  }

  /// A round has a panel of one head's output, so that a larger head takes no more registers.
  void sweepHeads() {
    const int64_t panels = ceilDiv(plan.headSize, layout.columns);
    tiles::Pipeline pipeline(k, blocks.stages);
    SharedTile values = pipeline.add(plan.tokens, layout.columns);
    SharedTile states = pipeline.add(layout.columns, plan.columns);
    ChunkDecays decays(k, pipeline, direction);
    SharedTile skips = pipeline.add(1, plan.tokens, k.ops().getF32Type());
    auto fetchPanel = [&](Expr round, tiles::Fetch &fetch) {
      Expr head = round / panels, first = round % panels * layout.columns;
      Expr item = k.itemOf(chunk, head);
      fetch.copy(isForward ? k.updatesOf(chunk, head, first)
                           : k.rowsOf(k.at.output, chunk, head, first),
                 values);
      fetch.copy(k.tileOf(isForward ? plan.states : plan.dStates, item, first), states);
      fetch.copy(k.factorOf(item, Factor::Skip), skips);
      decays.fetch(fetch, item);
    };
    headLeaving = headDStep = headDSkip = {layout.perRow(), 0.0F};
    pipeline.run(firstHead * panels, (firstHead + blocks.heads) * panels, 1,
                 {&headLeaving.values, &headDStep.values, &headDSkip.values}, fetchPanel,
                 [&](Expr round, const tiles::Stage &stage) {
                   computePanel(round / panels, round % panels * layout.columns, stage, decays,
                                stage(values), stage(states), stage(skips));
                 });
  }

  void computePanel(Expr head, Expr first, const tiles::Stage &stage, const ChunkDecays &decays,
                    const SharedTile &values, const SharedTile &state, const SharedTile &skips) {
    RegisterTile leaving = k.partialSums(layout), dStep = leaving, dSkip = leaving, step;
    RegisterTile within = startWithin(stage, decays, values), primal;
    if (!isForward) {
      // The value is needed only at the end. Loaded before the weights are done with, it would
      // take their registers, and a barrier is what keeps the assembler from moving it there.
      if (!k.limits.hasWarpgroups)
        k.KernelBuilder::barrier();
      primal = k.loadRaw(k.rowsOf(k.at.value, chunk, head, first), layout);
    }
    RegisterTile between = startBetween(state);
    k.await(within);
    k.await(between);
    RegisterTile edge = decays.toEdge(stage, layout), value = k.load(values, layout);
    RegisterTile skip = k.load(skips.transposed(), edge.layout);
    if (!isForward)
      step = decays.steps(stage, layout);
    RegisterTile result = k.map(layout, [&](const Element &e) {
      Expr read = between[e] * edge[e], sum = within[e] + read;
      if (isForward)
        return multiplyAdd(skip[e], value[e], sum);
      Expr own = widen(primal[e]);
      leaving[e] = multiplyAdd(own, read, leaving[e]);
      dStep[e] = multiplyAdd(own, sum, dStep[e]);
      dSkip[e] = multiplyAdd(own, value[e], dSkip[e]);
      return multiplyAdd(skip[e], value[e], sum * step[e]);
    });
    k.storeCoalesced(result, k.rowsOf(isForward ? k.at.output : k.at.dValue, chunk, head, first));
    if (isForward)
      return;
    // Each panel stores the head's sums so far, and the last one's stand.
    auto addTo = [&](RegisterTile &total, const RegisterTile &terms) -> RegisterTile & {
      RegisterTile sums = k.sumRows(terms);
      return total = k.map(sums.layout, [&](const Element &e) {
        return select(first == 0, sums[e], sums[e] + total[e]);
      });
    };
    leaving = k.map(leaving.layout, [&](const Element &e) { return leaving[e] * step[e]; });
    k.storeRows(addTo(headLeaving, leaving), plan.leaving, k.itemOf(chunk, head), 0);
    if (k.at.dStep) {
      storeForTokens(addTo(headDStep, dStep), k.at.dStep, head);
      storeForTokens(addTo(headDSkip, dSkip), k.at.dSkip, head);
    }
  }

  /// What the chunk's own tokens give. Each span's weights are computed while the tensor cores take
  /// the span before.
  RegisterTile startWithin(const tiles::Stage &stage, const ChunkDecays &decays,
                           const SharedTile &values) {
    RegisterTile sums(layout, 0.0F);
    for (auto [part, own] : llvm::enumerate(scores)) {
      int64_t first = static_cast<int64_t>(part) * plan.span;
      k.startMultiply(sums, decays.weigh(stage, own, first, /*stepped=*/isForward),
                      spanOf(values, part));
    }
    return sums;
  }

  /// And what the state gives, before its decay.
  RegisterTile startBetween(const SharedTile &state) {
    RegisterTile sums(layout, 0.0F);
    for (int64_t column = 0; column < plan.stateSize; column += blocks.columns) {
      SharedTile own = state.slice({0, column}, layout.columns, blocks.columns).transposed();
      if (sharedQueries)
        k.startMultiply(sums, querySlice(column), own);
      else
        k.startMultiply(sums, queries[column / blocks.columns], own);
    }
    return sums;
  }

  SharedTile querySlice(int64_t column) const {
    return sharedQueries->slice({0, column}, plan.tokens, blocks.columns);
  }

  SharedTile spanOf(const SharedTile &tile, size_t part) const {
    return tile.slice({static_cast<int64_t>(part) * plan.span, 0}, plan.span, tile.columns());
  }

  void storeForTokens(const RegisterTile &tile, const StridedArray &to, Expr head) {
    k.storeRows(tile, [&](Expr row, Expr value) {
      Expr token = k.firstTokenOf(chunk) + row;
      k.when(token < plan.length, [&] { to.store({chunk.sequence, token, head}, value); });
    });
  }

  const Plan &plan;
  const Blocks &blocks;
  ScanDirection direction;
  bool isForward;
  ChunkKernel k;
  Layout layout; ///< of a panel of the output
  ChunkKernel::Chunk chunk;
  Expr firstHead;
  /// For each span of the chunk's tokens, and for each slice of the state's columns.
  std::vector<RegisterTile> scores;
  std::vector<tiles::Fragments> queries;
  /// In the place of those, for wgmma.
  std::optional<SharedTile> sharedQueries;
  RegisterTile headLeaving, headDStep, headDSkip; ///< for each token, over the panels so far
};

} // namespace

GpuKernel emitHeads(const KernelSite &site, const Plan &plan, ScanDirection direction) {
  return HeadsKernel(site, plan, direction).emit();
}

} // namespace lfc::codegen::scan
