#include "codegen/tiles/attention/Sweep.h"

using namespace mlir;

namespace lfc::codegen::tiles {
namespace {

/// A part of the L2 cache that any GPU with tensor cores can spare.
constexpr int64_t sectionBytes = 16 << 20;

GlobalTile fromColumn(GlobalTile tile, Expr column) {
  tile.origin.back() = column;
  return tile;
}

} // namespace

// Blocks run a section of the matrices at a time, whose visited rows stay in the L2 cache. Within
// a section the heaviest start first, so that the light ones fill the gaps at its end.
Sweep::Sweep(TileBuilder &tiles, const GpuDescription &gpu, const SweepShape &shape,
             const Tiling &tiling, Order order, int64_t matrixBytes)
    : scores(tiles.sumsLayout(tiling.own, tiling.visited, tiling.warpColumns)), tiles(tiles),
      limits(tiles.limits), shape(shape), tiling(tiling) {
  int64_t rowTiles = ceilDiv(shape.ownRows, tiling.own);
  int64_t section = std::clamp<int64_t>(ceilDiv(2 * gpu.multiprocessors, rowTiles * tiling.slices),
                                        1, shape.matrices);
  section = std::clamp(sectionBytes / std::max<int64_t>(matrixBytes, 1), section, shape.matrices);
  while (shape.matrices % section != 0)
    ++section;
  auto [sectionNumber, turn, inSection, ownSlice] = delinearize(
      toWord(tiles.block()), {shape.matrices / section, rowTiles, section, tiling.slices});
  matrix = toIndex(sectionNumber * section + inSection);
  slice = toIndex(ownSlice);
  firstRow = (order == Order::LastFirst ? rowTiles - 1 - turn : turn) * tiling.own;
}

RegisterTile Sweep::sums(Side side) const {
  int64_t width = tiling.sumWidth(shape.tensors[side], limits);
  return {tiles.sumsLayout(tiling.own, width, tiling.warpColumns), 0.0F};
}

/// A tile that is both dotted and summed has its slices rotated, so that the block's own comes
/// first whichever it is. The own rows are rotated alike, which leaves dot products as they are.
void Sweep::copyRows(const GlobalTile &from, const SharedTile &to, Side side, Copy copy) const {
  const SweepShape::Tensor &tensor = shape.tensors[side];
  if (!tensor.isSummed || tiling.slices == 1)
    return copy(from, to);
  int64_t width = tiling.sumWidth(tensor, limits);
  for (int64_t n = 0; n < to.columns() / width; ++n)
    copy(fromColumn(from, (slice + n) % tiling.slices * width),
         to.slice({0, n * width}, to.rows(), width));
}

void Sweep::holdOwnRows(Side side) {
  std::optional<TileBuilder::Scope> passing;
  if (tiling.holdsFragments) {
    passing.emplace(tiles);
    if (side != KeySide)
      tiles.barrier();
  }
  ownTiles[side] = tiles.shared(tiling.own, tiling.tileWidth(shape.tensors[side], limits));
  copyRows(ownSources[side], ownTiles[side], side,
           [&](const GlobalTile &from, const SharedTile &to) { tiles.copy(from, to); });
  if (tiling.holdsFragments) {
    tiles.awaitCopies();
    ownFragments[side] = tiles.operand(ownTiles[side], scores);
  }
}

void Sweep::run(const Sources &own, Expr rounds, ArrayRef<Exprs *> variables,
                function_ref<Sources(Expr)> visited, function_ref<void(Expr)> body) {
  ownSources = own;
  if (tiling.stages == 0)
    return tiles.loop(0, toIndex(rounds), 1, variables, [&](Expr round) {
      visitedSources = visited(toWord(round));
      tiles.barrier();
      body(toWord(round));
    });

  TileBuilder::Scope scope(tiles);
  for (Side side : {KeySide, ValueSide})
    if (shape.tensors[side].isDotted)
      holdOwnRows(side);
  Pipeline pipeline(tiles, tiling.stages);
  std::array<SharedTile, 2> stages;
  for (Side side : {KeySide, ValueSide})
    stages[side] = pipeline.add(tiling.visited, tiling.tileWidth(shape.tensors[side], limits));
  pipeline.run(
      0, toIndex(rounds), 1, variables,
      [&](Expr round, Fetch &fetch) {
        Sources sources = visited(toWord(round));
        for (Side side : {KeySide, ValueSide})
          copyRows(sources[side], stages[side], side,
                   [&](const GlobalTile &from, const SharedTile &to) { fetch.copy(from, to); });
      },
      [&](Expr round, const Stage &stage) {
        visitedTiles = {stage(stages[KeySide]), stage(stages[ValueSide])};
        body(toWord(round));
      });
}

RegisterTile Sweep::streamDots(Side side) {
  constexpr int64_t columns = Tiling::streamedColumns;
  RegisterTile dots(scores, 0.0F);
  TileBuilder::Scope scope(tiles);
  Pipeline pipeline(tiles, 2);
  SharedTile own = pipeline.add(tiling.own, columns);
  SharedTile visited = pipeline.add(tiling.visited, columns);
  pipeline.run(
      0, shape.tensors[side].size, columns, {&dots.values},
      [&](Expr column, Fetch &fetch) {
        fetch.copy(fromColumn(ownSources[side], column), own);
        fetch.copy(fromColumn(visitedSources[side], column), visited);
      },
      [&](Expr, const Stage &stage) {
        tiles.multiply(dots, stage(own), stage(visited).transposed());
      });
  return dots;
}

RegisterTile Sweep::startDots(Side side) {
  if (tiling.stages == 0)
    return streamDots(side);
  RegisterTile dots(scores, 0.0F);
  if (tiling.holdsFragments)
    tiles.startMultiply(dots, ownFragments[side], visitedTiles[side].transposed());
  else
    tiles.startMultiply(dots, ownTiles[side], visitedTiles[side].transposed());
  return dots;
}

void Sweep::startSum(RegisterTile &sums, const RegisterTile &weights, Side side) {
  int64_t width = sums.layout.columns;
  if (tiling.stages > 0)
    return tiles.startMultiply(sums, weights, visitedTiles[side].slice({}, tiling.visited, width));
  TileBuilder::Scope scope(tiles);
  SharedTile rows = tiles.shared(tiling.visited, width);
  tiles.barrier();
  tiles.copy(fromColumn(visitedSources[side], firstColumn(side)), rows);
  tiles.awaitCopies();
  tiles.multiply(sums, weights, rows);
}

} // namespace lfc::codegen::tiles
