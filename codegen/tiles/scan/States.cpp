// The recurrence from chunk to chunk, which is the only part of a scan that is sequential:
//
//   forward    state   = across x state   + (step x to end x value)^T key
//   backward   d_state = across x d_state + (from start x d_output)^T query
//
// A round is one matmul, whose operands have been on their way for some rounds. Only the copies
// that other kernels read are rounded.

#include "codegen/tiles/scan/ChunkKernel.h"
#include "codegen/tiles/scan/ScanKernels.h"

namespace lfc::codegen::scan {

GpuKernel emitStates(const KernelSite &site, const Plan &plan, ScanDirection direction) {
  bool isForward = direction == ScanDirection::Forward;
  const Blocks &blocks = plan.ofStates;
  ChunkKernel k(site, isForward ? "_states" : "_d_states", plan, blocks.count, plan.stateWarps);
  // Neighbouring blocks read the same values, and then the same keys.
  auto coordinates = delinearize(k.block(), {plan.batch, plan.heads, plan.stateSlices()});
  Expr head = coordinates[1], slice = coordinates[2], column = slice * blocks.columns;
  Expr rounds = (k.at.realTokens + (plan.tokens - 1)) / plan.tokens;
  auto chunkOf = [&](Expr round) {
    return ChunkKernel::Chunk{coordinates[0], isForward ? round : rounds - 1 - round};
  };

  mlir::Type f32 = k.ops().getF32Type();
  tiles::Pipeline pipeline(k, blocks.stages);
  SharedTile values = pipeline.add(plan.tokens, plan.rows);
  SharedTile keys = pipeline.add(plan.tokens, blocks.columns);
  SharedTile edges = pipeline.add(1, plan.tokens, f32);
  SharedTile steps = isForward ? pipeline.add(1, plan.tokens, f32) : SharedTile();
  SharedTile states = isForward ? SharedTile() : pipeline.add(plan.rows, blocks.columns);
  SharedTile weighted = k.shared(plan.tokens, plan.rows);

  auto fetchChunk = [&](Expr round, tiles::Fetch &fetch) {
    ChunkKernel::Chunk chunk = chunkOf(round);
    Expr item = k.itemOf(chunk, head), group = head / plan.headsInGroup;
    fetch.copy(k.rowsOf(isForward ? k.at.value : k.at.output, chunk, head), values);
    fetch.copy(k.rowsOf(isForward ? k.at.key : k.at.query, chunk, group, column), keys);
    fetch.copy(k.factorOf(item, isForward ? Factor::ToEnd : Factor::FromStart), edges);
    if (isForward)
      fetch.copy(k.factorOf(item, Factor::Step), steps);
    else
      fetch.copy(k.tileOf(plan.states, item, 0, column), states);
  };

  auto weighValues = [&](const tiles::Stage &stage) {
    Layout layout = Layout::coalesced(plan.tokens, plan.rows, 8, k.kernel().threads);
    RegisterTile edge = k.load(stage(edges).transposed(), layout.perRow());
    RegisterTile step = isForward ? k.load(stage(steps).transposed(), edge.layout) : RegisterTile();
    RegisterTile weight = k.map(edge.layout, [&](const Element &e) {
      return isForward ? max(edge[e], 0.0F) * step[e] : max(edge[e], 0.0F);
    });
    RegisterTile value = k.load(stage(values), layout);
    k.store(k.map(layout, [&](const Element &e) { return value[e] * weight[e]; }), weighted);
  };

  RegisterTile state(k.sumsLayout(plan.rows, blocks.columns), 0.0F);
  auto advance = [&](Expr round, const tiles::Stage &stage) {
    Expr item = k.itemOf(chunkOf(round), head);
    Expr across = k.loadFactor(item, Factor::FromStart, plan.tokens - 1);
    weighValues(stage);
    k.storeCoalesced(state, k.tileOf(isForward ? plan.states : plan.dStates, item, 0, column));
    for (Expr &element : state.values)
      element = element * max(across, 0.0F);
    if (!isForward)
      k.storeRows(k.dotRows(state, k.load(stage(states), state.layout)), plan.passing, item, slice);
    k.barrier();
    k.multiply(state, weighted.transposed(), stage(keys));
  };
  pipeline.run(0, rounds, 1, {&state.values}, fetchChunk, advance);
  return k.kernel();
}

} // namespace lfc::codegen::scan
