#include "codegen/tiles/matmul/BlockOrder.h"

#include "codegen/gpu/RowGroups.h"

using namespace mlir;

namespace lfc::codegen::matmul {
namespace {

/// A wave of about a hundred blocks then covers a square of the result.
constexpr int64_t bandRows = 2048;

/// The tiles of one matrix of the result.
struct TileGrid {
  TileGrid(const Problem &problem, const TileSizes &sizes)
      : down(problem.grouping == Grouping::Rows
                 ? RowGroups::countTiles(problem.rows, problem.matrices, sizes.rows)
                 : ceilDiv(problem.rows, sizes.rows)),
        across(ceilDiv(problem.partColumns(), sizes.columns / problem.parts())),
        count(problem.isSymmetric ? down * (down + 1) / 2 : down * across),
        matrices(problem.grouping == Grouping::Rows ? 1 : problem.matrices) {}

  /// Down each column of a band of so many rows of tiles, and then on to the next band.
  std::pair<Expr, Expr> inBands(Expr number, int64_t band) const {
    band = std::min(band, down);
    Expr first = number / (band * across) * band, rest = number % (band * across);
    Expr height = down % band == 0 ? Expr(band) : min(down - first, band);
    return {first + rest % height, rest / height};
  }

  /// Diagonal by diagonal, each wrapping around. The first `count` have one of each mirrored pair.
  std::pair<Expr, Expr> inDiagonals(Expr number) const {
    Expr column = number % down;
    return {(column + number / down) % down, column};
  }

  int64_t down, across, count, matrices;
};

} // namespace

int64_t countBlocks(const Problem &problem, const TileSizes &sizes) {
  TileGrid grid(problem, sizes);
  return grid.matrices * grid.count;
}

BlockTile tileOfBlock(KernelBuilder &kernel, const Problem &problem, const TileSizes &sizes,
                      Value offsets, Value extent) {
  TileGrid grid(problem, sizes);
  Expr block = toWord(kernel.block()), number = block % grid.count;
  auto [down, across] =
      problem.isSymmetric ? grid.inDiagonals(number) : grid.inBands(number, bandRows / sizes.rows);
  BlockTile tile{.matrix = toIndex(block / grid.count),
                 .row = toIndex(down) * sizes.rows,
                 .column = toIndex(across) * (sizes.columns / problem.parts()),
                 .depthBegin = kernel.constant(0)};
  tile.isNeeded = tile.depthBegin == 0;

  if (problem.grouping != Grouping::None) {
    RowGroups groups{kernel, offsets, problem.matrices, graph::shapeOf(problem.a.view).front()};
    if (problem.grouping == Grouping::Rows) {
      RowGroups::Tile own = groups.findTile(toIndex(down), sizes.rows);
      tile.matrix = own.group;
      tile.row = own.begin;
      tile.rowEnd = own.groupEnd;
      tile.isNeeded = own.exists;
    } else {
      tile.depthBegin = groups.firstRow(tile.matrix);
      tile.depthEnd = max(groups.firstRow(tile.matrix + 1), tile.depthBegin);
    }
  } else if (problem.extent) {
    int64_t runs = problem.extent.getSize();
    Expr filled = toIndex(min(kernel.load(extent, 0), runs));
    Expr end = (filled * graph::shapeOf(problem.a.view).front() + (runs - 1)) / runs;
    if (problem.c.getType().getRank() == 3) {
      tile.isNeeded = tile.matrix < end;
    } else if (problem.a.rowsAreDepth) {
      tile.depthEnd = end;
    } else {
      tile.rowEnd = end;
      tile.isNeeded = tile.row < end;
    }
  }
  return tile;
}

} // namespace lfc::codegen::matmul
