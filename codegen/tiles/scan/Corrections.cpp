// A delta rule's recurrence from chunk to chunk. With a state of [value size, key size], and T and
// P from Inverses.cpp:
//
//   forward    updates = T beta (value - from start x key state^T)
//              state   = across x state + (to end x updates)^T key
//   backward   d_value = beta T^T (P^T d_output + to end x key d_state^T)
//              d_state = across x d_state + from start x (d_output^T query - d_value^T key)
//
// A state's rows do not meet, so a block has some of them. All is computed transposed, with those
// rows for its own, so that each matmul's left operand is the sums of the one before.

#include "codegen/tiles/scan/ChunkKernel.h"
#include "codegen/tiles/scan/ScanKernels.h"

namespace lfc::codegen::scan {
namespace {

class CorrectionsKernel {
public:
  CorrectionsKernel(const KernelSite &site, const Plan &plan, ScanDirection direction)
      : plan(plan), rows(plan.ofStates.columns), isForward(direction == ScanDirection::Forward),
        k(site, isForward ? "_states" : "_d_states", plan, plan.ofStates.count, plan.stateWarps),
        pipeline(k, plan.ofStates.stages), layout(k.sumsLayout(rows, plan.tokens)),
        state(k.sumsLayout(rows, plan.columns), 0.0F),
        rounds((k.at.realTokens + (plan.tokens - 1)) / plan.tokens) {
    auto coordinates = delinearize(k.block(), {plan.batch, plan.heads, plan.stateSlices()});
    sequence = coordinates[0];
    head = coordinates[1];
    slice = coordinates[2];

    keys = pipeline.add(plan.tokens, plan.columns);
    leavingKeys = plan.decaysByChannel() ? pipeline.add(plan.tokens, plan.columns) : keys;
    values = pipeline.add(plan.tokens, rows);
    inverse = pipeline.add(plan.tokens, plan.tokens);
    for (SharedTile *tile : {&fromStart, &toEnd, &betas})
      *tile = pipeline.add(1, plan.tokens, k.ops().getF32Type());
    if (isForward)
      return;
    queries = pipeline.add(plan.tokens, plan.columns);
    scores = pipeline.add(plan.tokens, plan.tokens);
    if (!plan.decaysByChannel())
      states = pipeline.add(rows, plan.columns);
  }

  GpuKernel emit() {
    pipeline.run(
        0, rounds, 1, {&state.values},
        [&](Expr round, tiles::Fetch &fetch) { fetchChunk(chunkOf(round), fetch); },
        [&](Expr round, const tiles::Stage &stage) { advance(chunkOf(round), stage); });
    return k.kernel();
  }

private:
  ChunkKernel::Chunk chunkOf(Expr round) const {
    return {sequence, isForward ? round : rounds - 1 - round};
  }

  void fetchChunk(const ChunkKernel::Chunk &chunk, tiles::Fetch &fetch) {
    Expr item = k.itemOf(chunk, head), group = head / plan.headsInGroup;
    auto fromTheStart = [&](const StridedArray &tensor, const Section &decayed) {
      return plan.decaysByChannel() ? k.tileOf(decayed, item) : k.rowsOf(tensor, chunk, group);
    };
    fetch.copy(fromTheStart(k.at.key, plan.keysFromStart), keys);
    if (plan.decaysByChannel())
      fetch.copy(k.tileOf(plan.keysToEnd, item), leavingKeys);
    fetch.copy(k.rowsOf(isForward ? k.at.value : k.at.output, chunk, head, slice * rows), values);
    fetch.copy(k.tileOf(plan.inverses, item), inverse);
    fetch.copy(k.factorOf(item, Factor::FromStart), fromStart);
    fetch.copy(k.factorOf(item, Factor::ToEnd), toEnd);
    fetch.copy(k.factorOf(item, Factor::Beta), betas);
    if (isForward)
      return;
    fetch.copy(fromTheStart(k.at.query, plan.queriesFromStart), queries);
    fetch.copy(k.tileOf(plan.scores, item), scores);
    if (!plan.decaysByChannel())
      fetch.copy(k.tileOf(plan.states, item, slice * rows), states);
  }

  /// Times each token's factor. A decay across a sample's start is negative, and counts as 0.
  RegisterTile times(const RegisterTile &tile, const SharedTile &factors, float sign = 1) {
    RegisterTile factor = k.load(factors, layout.perColumn());
    factor = k.map(factor.layout, [&](const Element &e) { return max(factor[e], 0.0F) * sign; });
    return k.map(layout, [&](const Element &e) { return tile[e] * factor[e]; });
  }

  template <class Left>
  RegisterTile product(const Left &left, const SharedTile &right) {
    RegisterTile sums(layout, 0.0F);
    k.multiply(sums, left, right);
    return sums;
  }

  void advance(const ChunkKernel::Chunk &chunk, const tiles::Stage &stage) {
    Expr item = k.itemOf(chunk, head);
    Expr across = k.loadFactor(item, Factor::FromStart, plan.tokens - 1);
    k.storeCoalesced(state, k.tileOf(isForward ? plan.states : plan.dStates, item, slice * rows));
    RegisterTile known = product(state, stage(isForward ? keys : leavingKeys).transposed());
    for (Expr &element : state.values)
      element = element * max(across, 0.0F);
    if (plan.decaysByChannel()) {
      RegisterTile own = k.load(k.tileOf(plan.across, item), state.layout.perColumn());
      state = k.map(state.layout, [&](const Element &e) { return state[e] * own[e]; });
    }
    if (isForward)
      correct(item, stage, known);
    else
      passBack(chunk, stage, known);
  }

  void correct(Expr item, const tiles::Stage &stage, RegisterTile known) {
    known = times(known, stage(fromStart));
    RegisterTile value = k.load(stage(values).transposed(), layout);
    RegisterTile error = k.map(layout, [&](const Element &e) { return value[e] - known[e]; });
    RegisterTile updates = product(times(error, stage(betas)), stage(inverse).transposed());
    k.storeCoalesced(updates.transposed(), k.tileOf(plan.updates, item, 0, slice * rows));
    k.multiply(state, times(updates, stage(toEnd)), stage(leavingKeys));
  }

  void passBack(const ChunkKernel::Chunk &chunk, const tiles::Stage &stage, RegisterTile dUpdates) {
    dUpdates = times(dUpdates, stage(toEnd));
    k.multiply(dUpdates, stage(values).transposed(), stage(scores));
    RegisterTile dValue = times(product(dUpdates, stage(inverse)), stage(betas));
    k.storeCoalesced(dValue.transposed(), k.rowsOf(k.at.dValue, chunk, head, slice * rows));
    tiles::Fragments erased = k.operand(times(dValue, stage(fromStart), -1), state.layout);
    if (!plan.decaysByChannel())
      k.storeRows(k.dotRows(state, k.load(stage(states), state.layout)), plan.passing,
                  k.itemOf(chunk, head), slice);
    k.multiply(state, erased, stage(keys));
    RegisterTile dOutput = k.load(stage(values).transposed(), layout);
    k.multiply(state, times(dOutput, stage(fromStart)), stage(queries));
  }

  const Plan &plan;
  int64_t rows; ///< of the state, in this block
  bool isForward;
  ChunkKernel k;
  tiles::Pipeline pipeline;
  Layout layout;      ///< of [rows, tokens]
  RegisterTile state; ///< or its gradient
  Expr rounds, sequence, head, slice;
  SharedTile keys, values, inverse, fromStart, toEnd, betas; ///< backward, `values` are d_output
  SharedTile queries, scores, states;                        ///< only backward
  SharedTile leavingKeys; ///< K-, where `keys` are K+; or else those again
};

} // namespace

GpuKernel emitCorrections(const KernelSite &site, const Plan &plan, ScanDirection direction) {
  return CorrectionsKernel(site, plan, direction).emit();
}

} // namespace lfc::codegen::scan
