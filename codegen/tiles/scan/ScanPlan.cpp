#include "codegen/tiles/scan/ScanPlan.h"

#include "codegen/tiles/TileBuilder.h"
#include "codegen/tiles/scan/ScanReplacer.h"

#include <bit>

using namespace mlir;

namespace lfc::codegen::scan {
namespace {

/// States are most of the traffic, and a chunk of 128 makes them as large as the values at
/// Mamba-2's sizes. A longer one has more scores than registers hold.
constexpr int64_t longestChunk = 128, shortestUsefulChunk = 32;
/// A thread holds a column of a delta rule's inverse.
constexpr int64_t longestDeltaChunk = 64;
/// Of a thread's registers, those that may hold tiles for the whole of a block's life.
constexpr int64_t lastingRegisters = 96;
/// A block's start and end take about as long as so many heads.
constexpr int64_t headsOfOverhead = 2;

int64_t powerFrom(int64_t size) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(size)); }

/// What depends on the sizes of a state and a chunk alone.
class TileSizes {
public:
  TileSizes(const GpuDescription &gpu, ScanSizes sizes, int64_t wanted, bool isDelta,
            bool byChannel)
      : limits(gpu), isDelta(isDelta), byChannel(byChannel),
        least(std::max({limits.rows, limits.columns, limits.depth})),
        rows(std::max(least, powerFrom(sizes.head))),
        columns(std::max(least, powerFrom(sizes.state))),
        tokens(std::clamp(powerFrom(wanted), least, isDelta ? longestDeltaChunk : longestChunk)),
        mostWarps(gpu.maxBlockThreads / limits.warpWidth) {
    while (tokens >= least && !fit())
      tokens /= 2;
  }

  struct Memory {
    int64_t fixed = 0, stage = 0;
  };

  /// A larger head's operands take the registers of half of the weights.
  int64_t span() const { return std::min(tokens, rows > panel ? panel / 2 : panel); }
  int64_t slice() const { return std::min(columns, panel); }

  Memory ofStates(int64_t width, bool isGradient) const {
    if (isDelta) {
      int64_t both = tile(tokens, columns) + tile(tokens, tokens);
      return {tile(width, std::max(columns, tokens)),
              both + tile(tokens, width) + factors(3) + (byChannel ? tile(tokens, columns) : 0) +
                  (isGradient ? both + tile(width, columns) : 0)};
    }
    return {tile(tokens, rows) + tile(rows, width), tile(tokens, rows) + tile(tokens, width) +
                                                        factors(2) +
                                                        (isGradient ? tile(rows, width) : 0)};
  }
  Memory ofHeads() const {
    int64_t width = std::min(rows, panel);
    return {tile(tokens, std::max(width, span())) +
                (limits.hasWarpgroups ? tile(tokens, columns) : 0),
            tile(tokens, width) + tile(width, columns) + factors(4)};
  }
  Memory ofInverses() const { return {3 * tile(tokens, tokens), factors(4)}; }
  int64_t channels() const { return std::min(columns, std::max(least, panel / 2)); }
  int64_t ofChannels() const { return 4 * tile(tokens, tokens) + 8 * tile(tokens, channels()); }
  Memory ofGroups(int64_t width) const {
    return {tile(tokens, width) + weights(),
            2 * tile(tokens, rows) + tile(rows, width) + factors(3)};
  }

  int64_t stateSlice() const {
    int64_t whole = isDelta ? std::min(rows, panel) : slice();
    return stagesFor(ofStates(whole, true)) > 0 ? whole : std::max(least, whole / 2);
  }

  /// Each slice computes the weights again, so it is as wide as it can be while the next head's
  /// tiles are on their way. Without asynchronous copies those wait in registers. A larger head's
  /// operands, and a delta rule's further terms, leave registers for one panel.
  int64_t groupSlice() const {
    int64_t width = std::min(columns, rows > panel || isDelta ? panel : 2 * panel);
    return stagesFor(ofGroups(width)) > (limits.hasAsyncCopies ? 1 : 0) ? width : slice();
  }

  /// With two `residents`, each block's waits are hidden by the other's work.
  int64_t stagesFor(Memory memory, int64_t residents = 1) const {
    int64_t room = limits.sharedBytes / residents - memory.fixed;
    int64_t stages = std::clamp<int64_t>(room / memory.stage, 0, limits.hasAsyncCopies ? 3 : 2);
    return stages < 2 && residents > 1 ? stagesFor(memory) : stages;
  }

  tiles::TileLimits limits;
  bool isDelta, byChannel;
  int64_t least, rows, columns;
  int64_t tokens; ///< below `least` if nothing fits
  int64_t mostWarps;

private:
  int64_t tile(int64_t height, int64_t width) const {
    return ceilDiv(2 * height * width, limits.sharedAlignment) * limits.sharedAlignment;
  }
  int64_t factors(int64_t count) const { return count * tile(2, tokens); }
  int64_t weights() const { return limits.chainsInRegisters ? 0 : tile(tokens, span()); }

  bool fit() const {
    // A row of scores, and one of queries in pairs.
    int64_t registers = (tokens + columns / 2) * limits.rows / limits.warpWidth;
    // The longest chunk is not worth waiting for each head's tiles.
    int64_t leastStages = limits.hasAsyncCopies && tokens == longestChunk ? 2 : 1;
    if (isDelta && (columns > 2 * panel || stagesFor(ofInverses()) == 0))
      return false;
    if (byChannel && ofChannels() > limits.sharedBytes)
      return false;
    return registers <= lastingRegisters && tokens / limits.rows <= mostWarps &&
           2 * tile(tokens, slice()) <= limits.sharedBytes &&
           stagesFor(ofStates(stateSlice(), true)) > 0 && stagesFor(ofHeads()) > 0 &&
           stagesFor(ofGroups(groupSlice())) >= leastStages;
  }
};

/// Shares each group's heads among blocks, so that the last wave of those ends soonest.
Blocks shareHeads(int64_t groups, int64_t heads, int64_t columns, int64_t stages,
                  const GpuDescription &gpu) {
  auto timeWith = [&](int64_t own) {
    return ceilDiv(groups * heads / own, gpu.multiprocessors) * (own + headsOfOverhead);
  };
  int64_t best = heads;
  for (int64_t own = heads - 1; own > 0; --own)
    if (heads % own == 0 && timeWith(own) < timeWith(best))
      best = own;
  return {groups * heads / best, std::min(stages, std::max<int64_t>(best, 2)), columns, best};
}

void layOutWorkspace(Plan &plan) {
  Builder types(plan.types.value.getContext());
  auto add = [&](int64_t count, int64_t rows, int64_t columns, Type element) {
    int64_t first =
        ceilDiv(plan.workspaceBytes, rows * columns * element.getIntOrFloatBitWidth() / 8);
    Section section{MemRefType::get({first + count, rows, columns}, element), first};
    plan.workspaceBytes = section.type.getNumElements() * element.getIntOrFloatBitWidth() / 8;
    return section;
  };
  int64_t items = plan.items();
  Type bf16 = types.getBF16Type(), f32 = types.getF32Type();
  if (plan.isDelta) {
    plan.updates = add(items, plan.tokens, plan.headSize, bf16);
    plan.inverses = add(items, plan.tokens, plan.tokens, bf16);
    if (plan.isGradient() || plan.decaysByChannel())
      plan.scores = add(items, plan.tokens, plan.tokens, bf16);
  }
  if (plan.decaysByChannel())
    for (Section *each : {&plan.keysFromStart, &plan.keysToEnd, &plan.queriesFromStart})
      *each = add(items, plan.tokens, plan.stateSize, bf16);
  plan.states = add(items, plan.headSize, plan.stateSize, bf16);
  if (plan.isGradient())
    plan.dStates = add(items, plan.headSize, plan.stateSize, bf16);
  plan.factors = add(items, factorCount, plan.tokens, f32);
  if (plan.decaysByChannel())
    plan.across = add(items, 1, plan.stateSize, f32);
  if (!plan.isGradient() || plan.decaysByChannel())
    return;
  int64_t slices = plan.slicesOf(plan.ofGroups), shares = plan.sharesOf(plan.ofGroups);
  for (Section *terms : {&plan.asLater, &plan.asEarlier})
    *terms = add(items, plan.isDelta ? 2 * slices : slices, plan.tokens, f32);
  plan.leaving = add(items, plan.isDelta ? slices : 1, plan.tokens, f32);
  plan.passing =
      add(items, plan.stateSlices(), plan.isDelta ? plan.ofStates.columns : plan.rows, f32);
  auto addParts = [&](int64_t parts) {
    return parts > 1 ? add(parts * plan.batch * plan.groups, plan.length, plan.stateSize, f32)
                     : Section();
  };
  plan.dQueries = addParts(shares);
  plan.dKeys = addParts(plan.isDelta ? 3 * shares : shares);
}

} // namespace

int64_t Section::bytes() const {
  return !type ? 0
               : (type.getDimSize(0) - first) * type.getDimSize(1) * type.getDimSize(2) *
                     type.getElementTypeBitWidth() / 8;
}

std::optional<Plan> Plan::of(const ScanProblem &problem, const GpuDescription &gpu) {
  TileSizes sizes(gpu, {problem.headSize, problem.stateSize},
                  std::min(problem.chunk, problem.length), problem.isDelta,
                  problem.decaysByChannel());
  if (sizes.tokens < sizes.least || (problem.decaysByChannel() && problem.headsInGroup > 1))
    return std::nullopt;
  Plan plan(problem);
  plan.tokens = sizes.tokens;
  plan.rows = sizes.rows;
  plan.columns = sizes.columns;
  plan.chunks = ceilDiv(plan.length, plan.tokens);
  plan.span = sizes.span();
  plan.channels = sizes.channels();
  plan.chunkWarps = plan.tokens / sizes.limits.rows;

  int64_t slice = plan.ofStates.columns = sizes.stateSlice();
  plan.stateWarps =
      std::min((plan.isDelta ? slice : plan.rows) / sizes.limits.rows, sizes.mostWarps);
  plan.ofStates.count = plan.batch * plan.heads * plan.stateSlices();
  int64_t residents = plan.ofStates.count > gpu.multiprocessors ? 2 : 1;
  plan.ofStates.stages = sizes.stagesFor(sizes.ofStates(slice, plan.isGradient()), residents);
  int64_t groups = plan.batch * plan.chunks * plan.groups, width = sizes.groupSlice();
  plan.ofHeads =
      shareHeads(groups, plan.headsInGroup, sizes.slice(), sizes.stagesFor(sizes.ofHeads()), gpu);
  plan.ofGroups = shareHeads(groups * ceilDiv(plan.stateSize, width), plan.headsInGroup, width,
                             sizes.stagesFor(sizes.ofGroups(width)), gpu);
  if (plan.isDelta)
    plan.ofInverses = shareHeads(groups, plan.headsInGroup, sizes.slice(),
                                 sizes.stagesFor(sizes.ofInverses()), gpu);
  layOutWorkspace(plan);
  return plan;
}

int64_t Plan::extraBytes() const {
  int64_t values = 2 * types.value.getNumElements(), keys = 2 * types.key.getNumElements();
  int64_t state = states.bytes(), factor = factors.bytes() / factorCount;
  int64_t carrying = values + keys + state + 2 * factor, ofDecays = factorCount * factor;
  if (isDelta) {
    // Beyond `carrying`: the keys for the inverses, those written and read, and the updates
    // written.
    int64_t solving = ofDecays + carrying + 2 * inverses.bytes() + values + keys + 5 * factor;
    if (decaysByChannel()) // K+, K-, Q+ and P are written and read, and again by a gradient
      return solving + (isGradient() ? 3 : 2) * (3 * keys + scores.bytes()) +
             (isGradient() ? 3 * (state + values + keys) : state + values);
    if (!isGradient())
      return solving + state + 4 * factor;
    int64_t back = 2 * scores.bytes() + inverses.bytes() + 2 * state + 3 * keys + 3 * factor;
    int64_t byGroups = 4 * (2 * (values + keys)) + 3 * state + 12 * factor;
    int64_t terms = 2 * asLater.bytes() + leaving.bytes() + passing.bytes();
    return solving + back + byGroups + 2 * (dQueries.bytes() + dKeys.bytes() + terms);
  }
  if (!isGradient())
    return ofDecays + carrying + state + 4 * factor;
  int64_t byGroups = 2 * (values + keys) + state + 3 * factor + 2 * dQueries.bytes();
  int64_t terms = 2 * (2 * asLater.bytes() + leaving.bytes() + passing.bytes());
  // The kernel for d_value reads each operand, and the backward carry also reads the states.
  return ofDecays + (2 * carrying + state) + (state + 4 * factor) + 2 * byGroups + terms;
}

} // namespace lfc::codegen::scan

namespace lfc::codegen {

ScanSizes largestScanSizes(const GpuDescription &gpu, bool isDelta) {
  if (gpu.mma)
    for (ScanSizes sizes : {ScanSizes{128, 256}, {128, 128}, {64, 128}, {64, 64}, {32, 32}})
      if (scan::TileSizes(gpu, sizes, scan::longestChunk, isDelta, /*byChannel=*/false).tokens >=
          scan::shortestUsefulChunk)
        return sizes;
  return {};
}

} // namespace lfc::codegen
