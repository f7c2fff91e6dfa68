#include "codegen/tiles/matmul/MatmulKernel.h"

#include <numeric>

using namespace mlir;
using namespace lfc::codegen::tiles;

namespace lfc::codegen::matmul {

LowRankTerm::LowRankTerm(MatmulKernel &kernel) : kernel(kernel) {
  if (!kernel.problem.lowRankA.view)
    return;
  rank = graph::shapeOf(kernel.problem.lowRankA.view).back();
  // The pipeline's stages have room for so deep a slice.
  depth = std::min<int64_t>(llvm::alignTo(rank, kernel.tiles.limits.depth), kernel.sizes.depth);
  if (kernel.tiles.limits.hasWarpgroups)
    waiting = load(0);
}

/// Past an edge it reads the last row or columns again. To choose zeros would wait for the load.
RegisterTile LowRankTerm::load(const Operand &operand, Expr line, int64_t lines, Expr first) {
  TileBuilder &tiles = kernel.tiles;
  Expr row = operand.rowsAreDepth ? first : line, column = operand.rowsAreDepth ? line : first;
  ArrayRef<int64_t> shape = graph::shapeOf(operand.view).take_back(2);
  SmallVector<int64_t> strides = stridesOf(operand.view.getType());
  strides.insert(strides.begin(), 3 - strides.size(), 0);
  int64_t width = kernel.tileOf(operand.view, 0, 0).accessWidth();
  if (operand.rowsAreDepth)
    width = std::gcd(width, kernel.problem.partColumns());
  RegisterTile tile;
  tile.layout = operand.rowsAreDepth ? Layout::coalesced(depth, lines, width, kernel.threads())
                                     : Layout::coalesced(lines, depth, width, kernel.threads());
  forEachRun(tiles, tile.layout, width, [&](const Element &element, size_t) {
    Expr index = kernel.block.matrix * strides[0] +
                 min(element.row() + row, shape[0] - 1) * strides[1] +
                 min(element.column() + column, shape[1] - width);
    tile.values.append(tiles.loadAligned(kernel.arrayOf(operand.view), index, width));
  });
  return tile;
}

LowRankTerm::Slice LowRankTerm::load(Expr first) {
  const Problem &problem = kernel.problem;
  Slice slice = {load(problem.lowRankA, kernel.block.row, kernel.sizes.rows, first)};
  for (int64_t part = 0; part < problem.parts(); ++part)
    slice.push_back(load(problem.lowRankB, kernel.block.column + part * problem.partColumns(),
                         kernel.partColumns(), first));
  return slice;
}

void LowRankTerm::multiply(RegisterTile &sums, Slice slice, Expr first) {
  TileBuilder &tiles = kernel.tiles;
  if (RegisterTile &left = slice.front(); rank % depth != 0)
    left = tiles.map(left.layout, [&](const Element &element) {
      return select(element.column() + first < rank, widen(left[element]), 0.0F);
    });
  TileBuilder::Scope scope(tiles);
  bool isTurned = kernel.problem.lowRankB.rowsAreDepth;
  SharedTile a = tiles.shared(kernel.sizes.rows, depth);
  SharedTile b = isTurned ? tiles.shared(depth, kernel.sizes.columns).transposed()
                          : tiles.shared(kernel.sizes.columns, depth);
  tiles.barrier();
  tiles.store(slice.front(), a);
  for (int64_t line = 0; const RegisterTile &part : llvm::drop_begin(slice)) {
    SharedTile to = b.slice({line, 0}, kernel.partColumns(), depth);
    tiles.store(part, isTurned ? to.transposed() : to);
    line += kernel.partColumns();
  }
  tiles.barrier();
  tiles.multiply(sums, a, b.transposed());
}

void LowRankTerm::addTo(RegisterTile &sums) {
  int64_t done = waiting.empty() ? 0 : depth;
  if (done > 0)
    multiply(sums, waiting, 0);
  if (done < rank)
    kernel.tiles.loop(done, rank, depth, {&sums.values},
                      [&](Expr first) { multiply(sums, load(first), first); });
}

} // namespace lfc::codegen::matmul
