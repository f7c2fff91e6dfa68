#include "codegen/tiles/matmul/MatmulKernel.h"

using namespace mlir;
using namespace lfc::codegen::tiles;

namespace lfc::codegen::matmul {

ScaledSums::ScaledSums(MatmulKernel &kernel)
    : kernel(kernel), piece(kernel.tiles.sumsLayout(kernel.sizes.rows, kernel.sizes.pieceColumns,
                                                    kernel.sizes.warpColumns)) {
  Layout whole{piece.rows, kernel.sizes.columns, piece.threads, {}};
  for (int64_t first = 0; first < whole.columns; first += piece.columns)
    for (Offset offset : piece.registers)
      whole.registers.push_back(offset + Offset{0, first});
  total = {whole, kernel.tiles.constant(0.0F)};
}

Expr ScaledSums::scaleOf(const Scales &scales, Expr line, int64_t count, Expr at) {
  constexpr int64_t pairsInBlock = graph::scaleBlock / 2;
  Expr index = kernel.block.matrix * scales.matrixStride +
               min(line, count - 1) / scales.lines * scales.lineStride +
               at / pairsInBlock * scales.depthStride;
  return kernel.tiles.load(kernel.arrayOf(scales.view), index);
}

void ScaledSums::add(Expr at, const SharedTile &a, const SharedTile &b) {
  TileBuilder &tiles = kernel.tiles;
  const Problem &problem = kernel.problem;
  RegisterTile ofRows = tiles.map(piece.perRow(), [&](const Element &element) {
    return scaleOf(problem.a.scales, kernel.block.row + element.row(), problem.rows, at);
  });

  RegisterTile part(piece, 0.0F);
  Expr *sum = total.values.begin();
  for (int64_t first = 0; first < total.layout.columns; first += piece.columns) {
    Expr start = kernel.block.column + (first / kernel.partColumns() * problem.partColumns() +
                                        first % kernel.partColumns());
    auto scaleAt = [&](Expr column) {
      return scaleOf(problem.b.scales, column, problem.columns, at);
    };
    // A piece lies within one square, whose scale then joins the rows'.
    bool byColumns = problem.b.scales.lines == 1;
    RegisterTile factors = ofRows, ofColumns;
    if (byColumns) {
      ofColumns = tiles.map(piece.perColumn(), [&](const Element &element) {
        return scaleAt(start + element.column());
      });
    } else {
      Expr shared = scaleAt(start);
      for (Expr &factor : factors.values)
        factor = factor * shared;
    }

    tiles.multiplyOver(part, a, b.slice({first, 0}, piece.columns, b.columns()).transposed());
    tiles.forEach(piece, [&](const Element &element) {
      Expr term = byColumns ? part[element] * ofColumns[element] : part[element];
      *sum = multiplyAdd(term, factors[element], *sum);
      ++sum;
    });
  }
}

} // namespace lfc::codegen::matmul
