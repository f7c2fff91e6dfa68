#include "codegen/tiles/matmul/TileSizes.h"

#include "codegen/fusion/GpuFusion.h"
#include "codegen/tiles/TileBuilder.h"

namespace lfc::codegen::matmul {
namespace {

constexpr int64_t shortestSide = 16, longestSide = 256;
/// The sums that a warp holds at most: 128 registers a thread, in a warp of 32.
constexpr int64_t sumsPerWarp = int64_t{64} * 64;
/// A multiprocessor has four tensor cores, and a warp uses one.
constexpr int64_t fewestWarps = 4, mostWarps = 8;
/// To bring in one element of an operand costs about as much as so many multiply-adds with it.
constexpr double copyCost = 48, computeCost = 4 * copyCost;
/// A tile that is estimated to be slower than the best by more than this is not timed.
constexpr double worthTiming = 1.1;

/// In FP8 a piece's own sums take registers beside the tile's, and it has one of b's squares. Fails
/// if it cannot, or if a scale for each column would take too many more.
bool cutIntoPieces(TileSizes &tile, const Problem &problem) {
  tile.pieceColumns = tile.columns;
  if (!problem.isFp8())
    return true;
  tile.pieceColumns = std::min(tile.columns / problem.parts(), graph::scaleBlock);
  if (problem.parts() > 1)
    return problem.partColumns() % tile.pieceColumns == 0;
  return tile.pieceColumns == tile.columns || problem.b.scales.lines > 1;
}

/// Fails if the warps cannot share the tile. An epilogue that quantizes has its own kernel's tile
/// and threads.
bool arrangeWarps(TileSizes &tile, const Problem &problem, const tiles::TileLimits &limits,
                  const GpuDescription &gpu) {
  int64_t down = tile.rows / limits.rows, across = tile.pieceColumns / limits.columns;
  int64_t sums = tile.rows * tile.pieceColumns * (problem.isFp8() ? 2 : 1);
  tile.warps = std::max<int64_t>(fewestWarps, llvm::PowerOf2Ceil(sums / sumsPerWarp));
  if (problem.split.quantizes) {
    tile.warps = Tiling::threads / limits.warpWidth;
    if (tile.rows != graph::scaleBlock || tile.columns != graph::scaleBlock * problem.parts())
      return false;
  }
  tile.warpColumns = 1;
  if (tile.warps > std::min(mostWarps, gpu.maxBlockThreads / limits.warpWidth))
    return false;
  if (limits.hasWarpgroups)
    return tile.warps <= down && across > 0;
  // A warp's part is as square as it can be, so that it loads the fewest fragments.
  tile.warps = std::min(tile.warps, down * across);
  auto warpRows = [&] { return tile.warps / tile.warpColumns; };
  while (tile.warpColumns < std::min(tile.warps, across) &&
         (warpRows() > down || tile.columns / tile.warpColumns > 2 * tile.rows / warpRows()))
    tile.warpColumns *= 2;
  return tile.warps > 0;
}

/// Fails if no pipeline fits. A block of few warps leaves room for a second where it can: one's
/// matmuls then run beside the other's epilogue.
bool sizePipeline(TileSizes &tile, const Problem &problem, const tiles::TileLimits &limits) {
  constexpr int64_t usualStages = 4, mostStages = 8, bytesInFlight = int64_t{64} * 1024;
  bool isStaged = problem.epilogue || graph::elementOf(problem.c).isBF16();
  int64_t resultBytes =
      isStaged ? tile.rows * tile.columns * graph::elementBytes(problem.c.getType()) : 0;
  if (problem.split.quantizes)
    resultBytes += Tiling::sharedBytes(problem.epilogue.kernel);
  int64_t deepest = std::max<int64_t>(limits.depth, llvm::PowerOf2Ceil(problem.depth));

  auto fits = [&](int64_t depth, int64_t budget) {
    tile.depth = std::clamp(depth, limits.depth, deepest);
    auto bytesOf = [&](int64_t side) {
      return static_cast<int64_t>(llvm::alignTo(side * tile.depth * 2, limits.sharedAlignment));
    };
    int64_t stageBytes = bytesOf(tile.rows) + bytesOf(tile.columns);
    int64_t wanted = 2;
    if (limits.hasAsyncCopies)
      wanted = std::clamp(ceilDiv(problem.depth, tile.depth), wanted,
                          std::clamp(bytesInFlight / stageBytes, usualStages, mostStages));
    tile.stages = std::min(wanted, budget / stageBytes);
    return tile.stages >= std::min<int64_t>(wanted, 3) && resultBytes <= budget;
  };
  int64_t all = limits.sharedBytes, share = tile.warps <= fewestWarps ? all / 2 : all;
  return fits(64, share) || fits(32, share) || fits(64, all) || fits(32, all) || fits(16, all);
}

/// In multiply-adds for each step of the depth, on the multiprocessor that has the most tiles.
double estimate(const TileSizes &tile, const Problem &problem, const GpuDescription &gpu) {
  int64_t down = ceilDiv(problem.rows, tile.rows);
  int64_t across = ceilDiv(problem.partColumns(), tile.columns / problem.parts());
  int64_t count = problem.matrices * down * across;
  if (problem.isSymmetric)
    count = problem.matrices * down * (down + 1) / 2;
  if (problem.grouping == Grouping::Rows) // a group's last tile is half empty, on average
    count = across * std::max(std::min(problem.matrices, problem.groupedRows),
                              problem.groupedRows / tile.rows + problem.matrices / 2);
  auto costOf = [](const Operand &operand) {
    return operand.isComputed() ? computeCost : copyCost;
  };
  return ceilDiv(count, gpu.multiprocessors) *
         (tile.rows * (tile.columns + costOf(problem.a)) + tile.columns * costOf(problem.b));
}

} // namespace

llvm::SmallVector<TileSizes, 2> chooseTileSizes(const Problem &problem, const GpuDescription &gpu) {
  tiles::TileLimits limits(gpu);
  // Parts that lie side by side in shared memory are copied in whole panels, with no bank conflict.
  constexpr int64_t panelColumns = 64;
  int64_t narrowestPart =
      problem.parts() > 1 && (problem.b.rowsAreDepth || problem.lowRankB.rowsAreDepth)
          ? panelColumns
          : shortestSide;
  llvm::SmallVector<int64_t> widths;
  for (int64_t columns = narrowestPart * problem.parts(); columns <= longestSide; columns *= 2)
    widths.push_back(columns);
  // Small models' widths, such as 576 and 960, are multiples of three panels.
  if (limits.hasWarpgroups && problem.parts() == 1 && !problem.isFp8())
    widths.push_back(3 * panelColumns);
  llvm::SmallVector<std::pair<double, TileSizes>> ranked;
  for (int64_t rows = shortestSide; rows <= longestSide; rows *= 2)
    for (int64_t columns : widths)
      if (TileSizes tile{rows, columns};
          (!problem.isSymmetric || rows == columns) && cutIntoPieces(tile, problem) &&
          arrangeWarps(tile, problem, limits, gpu) && sizePipeline(tile, problem, limits))
        ranked.emplace_back(estimate(tile, problem, gpu), tile);
  if (ranked.empty())
    return {};
  std::ranges::sort(ranked, {}, [](const auto &each) {
    return std::tuple(each.first, each.second.rows, each.second.columns);
  });

  // What the estimate cannot tell is how much a second block on a multiprocessor hides.
  auto [least, best] = ranked.front();
  for (auto [cost, tile] : ranked)
    if (tile.warps != best.warps && cost <= worthTiming * least)
      return {best, tile};
  return {best};
}

} // namespace lfc::codegen::matmul
