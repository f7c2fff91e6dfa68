#include "codegen/tiles/attention/Tiling.h"

#include "codegen/targets/AttentionLibrary.h"

#include <cmath>
#include <map>

namespace lfc::codegen::tiles {
namespace {

constexpr int64_t bf16Size = 2;
constexpr int64_t mostAttentionThreads = 256;
constexpr int64_t registersBesideTiles = 64;
/// A slice starts at one of a shared tile's panels.
constexpr int64_t sliceUnit = 64;

/// What one tiling of a sweep needs, and roughly how long it takes.
class TilingEstimate {
public:
  TilingEstimate(const SweepShape &shape, const Tiling &tiling, const GpuDescription &gpu,
                 const TileLimits &limits)
      : shape(shape), tiling(tiling), gpu(gpu), limits(limits),
        threads(tiling.warps * limits.warpWidth), rowWarps(tiling.warps / tiling.warpColumns),
        byWarpgroups(limits.hasWarpgroups && rowWarps % 4 == 0),
        chains(limits.chainsInRegisters && tiling.warpColumns == 1) {
    for (const SweepShape::Tensor &tensor : shape.tensors) {
      int64_t width = tiling.tileWidth(tensor, limits);
      loaded += width;
      if (tensor.isDotted) {
        ++dots;
        dotted += width;
        widestDotted = std::max(widestDotted, width);
      }
      if (tensor.isSummed) {
        ++sums;
        summed += tiling.sumWidth(tensor, limits);
        widestSum = std::max(widestSum, tiling.sumWidth(tensor, limits));
      }
    }
  }

  bool fits() const {
    // A few rows are not worth a warpgroup, and any more are.
    bool suitsChip = !limits.hasWarpgroups || byWarpgroups || shape.ownRows <= 32;
    bool mayHoldFragments = tiling.stages > 0 && !byWarpgroups;
    return suitsChip && threads <= std::min(mostAttentionThreads, gpu.maxBlockThreads) &&
           tiling.visited % (limits.columns * tiling.warpColumns) == 0 &&
           tiling.visited % limits.depth == 0 && (mayHoldFragments || !tiling.holdsFragments) &&
           registers() <= registerBudget() && sharedBytes() <= limits.sharedBytes;
  }

  /// In cycles of a multiprocessor like an A100's or an H100's. It only serves to rank tilings,
  /// and is fitted to an H100's order at head sizes 64 and 128.
  double cycles() const {
    constexpr double sharedRate = 128, scalarRate = 128; // bytes, or lanes
    constexpr double barrier = 80, drain = 600, latency = 600;
    double globalRate = byWarpgroups ? 64 : 32;
    auto real = [](int64_t count) { return static_cast<double>(count); };
    double own = real(tiling.own), visited = real(tiling.visited), work = real(dotted + summed);

    // For each score.
    double tensorCores = work / (byWarpgroups ? 2048 : 1024);
    double elementsRead =
        work / (byWarpgroups ? 64 : own / real(rowWarps)) +
        (tiling.holdsFragments ? 0 : real(dotted * tiling.warpColumns) / visited) +
        (chains ? 0 : real(sums * (1 + tiling.warpColumns)));
    double shared = bf16Size * elementsRead / sharedRate;
    double global = bf16Size / globalRate *
                    (real(loaded) / own + (tiling.stages == 0 ? real(dotted) / visited : 0));
    double scalar = (14 + (shape.isForward ? real(summed + 64) / visited : 0)) / scalarRate;
    double onChip = std::max(tensorCores, shared);

    // Other blocks on the multiprocessor hide a block's waits.
    int64_t resident = std::clamp<int64_t>(
        std::min(limits.sharedBytes / sharedBytes(),
                 2048 /
                     (tiling.warps * std::min<int64_t>(256, registers() + registersBesideTiles))),
        1, 4);
    bool overlaps = tiling.stages > 1 || (tiling.stages == 1 && !limits.hasAsyncCopies);
    double score = std::max(onChip, global) + (tensorCores + shared + global) / 8 +
                   (overlaps ? 0 : std::min(onChip, global) / real(resident));
    double exposedLoads = tiling.stages == 0 ? real(dotted / Tiling::streamedColumns + sums)
                          : overlaps         ? 0
                                             : 1;
    double waits = barrier * real(1 + (chains ? 0 : 2 * sums) + (tiling.stages == 1 ? 1 : 0)) +
                   (byWarpgroups ? drain : 0) + latency * exposedLoads;
    double busy = std::sqrt(std::min(1.0, real(resident * tiling.warps) / 8));
    // A block's warps go in step, so only another block's matmuls can run beside their softmax.
    double both = resident > 1 ? std::max(score, scalar) + std::min(score, scalar) / real(resident)
                               : score + scalar;
    double round = own * visited * both / busy + waits / real(resident);
    double rounds = real(shape.visitedHeads) *
                    std::max(1.0, (real(shape.typicalRows) + (own + visited) / 2) / visited);
    double block = rounds * round + (tiling.holdsFragments ? 4 : 3) * latency / real(resident);
    // The longest block takes twice the mean.
    return block * std::max(2.0, real(tiling.blocks(shape)) / real(gpu.multiprocessors));
  }

private:
  /// Of a thread's 255. Addresses take the rest, and so do operands on their way to a warp's own
  /// matmul. The defaults are what ptxas assembles with no spill for sm_90 and sm_80.
  int64_t registerBudget() const {
    std::span<const std::string> stated = attentionList(gpu, "tile_registers");
    return !stated.empty() ? std::stoi(stated.front()) : byWarpgroups ? 200 : 168;
  }

  int64_t registers() const {
    int64_t words = tiling.own * (summed + dots * tiling.visited);
    if (tiling.holdsFragments)
      words += tiling.own * dotted * tiling.warpColumns / 2;
    if (!chains)
      words += tiling.own * tiling.visited * tiling.warpColumns / 2;
    if (!limits.hasAsyncCopies && tiling.stages > 0) // on their way to shared memory
      words += tiling.visited * loaded / 2;
    if (tiling.stages == 0) // likewise, or their addresses
      words +=
          (tiling.visited * widestSum + (tiling.own + tiling.visited) * Tiling::streamedColumns) /
          2;
    // Each row that a thread has a part of brings statistics and addresses.
    return words / threads + 8 * tiling.own / rowWarps / limits.rows + shape.otherRegisters;
  }

  int64_t sharedBytes() const {
    auto bytes = [&](int64_t count) -> int64_t {
      return llvm::alignTo(count, limits.sharedAlignment);
    };
    auto tile = [&](int64_t rows, int64_t columns) { return bytes(rows * columns * bf16Size); };
    // Two bits for each score, two numbers for each query, a row reduction, and barriers.
    int64_t small = bytes(tiling.own * tiling.visited / 4) + 2 * bytes(4 * tiling.visited) +
                    bytes(4 * tiling.own * tiling.warpColumns) + 2 * bytes(64);
    int64_t weights = chains ? 0 : tile(tiling.own, tiling.visited);
    int64_t sweep = tiling.stages == 0
                        ? std::max(2 * tile(tiling.own + tiling.visited, Tiling::streamedColumns),
                                   tile(tiling.visited, widestSum) + weights)
                        : tiling.stages * tile(tiling.visited, loaded) + weights;
    if (tiling.holdsFragments)
      sweep = std::max(sweep, tile(tiling.own, widestDotted));
    else if (tiling.stages > 0)
      sweep += tile(tiling.own, dotted);
    return small + std::max(sweep, tile(tiling.own, widestSum));
  }

  const SweepShape &shape;
  const Tiling &tiling;
  const GpuDescription &gpu;
  const TileLimits &limits;
  int64_t threads, rowWarps;
  bool byWarpgroups, chains;
  /// How many tensors are dotted and summed, and their columns in all.
  int64_t dots = 0, sums = 0;
  int64_t dotted = 0, summed = 0, loaded = 0, widestDotted = 0, widestSum = 0;
};

} // namespace

int64_t Tiling::sumWidth(const SweepShape::Tensor &tensor, const TileLimits &limits) const {
  int64_t unit = std::max({limits.depth, limits.columns * warpColumns, slices > 1 ? sliceUnit : 1});
  return llvm::alignTo(ceilDiv(tensor.size, slices), unit);
}

int64_t Tiling::tileWidth(const SweepShape::Tensor &tensor, const TileLimits &limits) const {
  return tensor.isSummed ? sumWidth(tensor, limits) * (tensor.isDotted ? slices : 1)
                         : static_cast<int64_t>(llvm::alignTo(tensor.size, limits.depth));
}

std::vector<Tiling> tilingsFor(const SweepShape &shape, const GpuDescription &gpu) {
  TileLimits limits(gpu);
  std::multimap<double, Tiling> found;
  auto consider = [&](Tiling tiling) {
    for (int64_t slices : {1, 2, 3, 4, 8})
      for (int64_t stages : {2, 1, 0})
        for (bool holdsFragments : {false, true}) {
          std::tie(tiling.slices, tiling.stages, tiling.holdsFragments) =
              std::tuple(slices, stages, holdsFragments);
          TilingEstimate estimate(shape, tiling, gpu, limits);
          if ((slices - 1) * sliceUnit < shape.tensors[KeySide].size && estimate.fits())
            found.emplace(estimate.cycles(), tiling);
        }
  };
  for (int64_t warps : {1, 2, 4, 8})
    for (int64_t warpColumns = 1; warpColumns <= std::min<int64_t>(warps, 4); warpColumns *= 2)
      for (int64_t warpRows : {limits.rows, 2 * limits.rows})
        for (int64_t visited = Tiling::leastVisited; visited <= 128; visited *= 2)
          consider({warps, warpColumns, warps / warpColumns * warpRows, visited});
  auto tilings = llvm::make_second_range(found);
  return {tilings.begin(), tilings.end()};
}

} // namespace lfc::codegen::tiles
