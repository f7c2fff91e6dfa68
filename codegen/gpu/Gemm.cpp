// The generated matrix product: one tile of c for each block.

#include "codegen/gpu/TileProduct.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

Matrix nextMatrix(KernelBuilder &kernel, MemRefType type, bool transpose) {
  Matrix matrix{kernel.nextArgument(), 0, type.getDimSize(0), type.getDimSize(1),
                stridesOf(type)[0],    1};
  return transpose ? matrix.transposed() : matrix;
}

} // namespace

GpuKernel emitGemmKernel(const KernelSite &site, const GemmProblem &problem) {
  int64_t rows = problem.c.getDimSize(0);
  int64_t columns = problem.c.getDimSize(1);
  int64_t count = sumsPerSide(rows, columns, site.gpu);
  int64_t extent = count * tileSide;
  int64_t rowTiles = ceilDiv(rows, extent);
  int64_t columnTiles = ceilDiv(columns, extent);

  SmallVector<MemRefType> operands = {problem.a, problem.b, problem.bias, problem.c};
  llvm::erase(operands, MemRefType());
  KernelBuilder kernel(site, operands, rowTiles * columnTiles, tileThreads);
  Matrix a = nextMatrix(kernel, problem.a, problem.transposeA);
  Matrix b = nextMatrix(kernel, problem.b, problem.transposeB);
  Value bias = problem.bias ? kernel.nextArgument() : Value();
  Matrix c = nextMatrix(kernel, problem.c, /*transpose=*/false);
  Value staging = productStaging(kernel, count);

  // Blocks run along the shorter side first, so the larger operand is read from memory once.
  bool rowsFirst = rowTiles < columnTiles;
  auto [outer, inner] = delinearize(
      kernel.block(), {std::max(rowTiles, columnTiles), std::min(rowTiles, columnTiles)});
  Tile sums{tileRows(kernel, (rowsFirst ? inner : outer) * extent, count),
            tileColumns(kernel, (rowsFirst ? outer : inner) * extent, count)};
  multiplyMatrices(kernel, sums, a, b, staging);
  for (int64_t j = 0; bias && j < count; ++j) {
    Expr term = widen(kernel.load(bias, min(sums.columns[j], columns - 1)));
    for (int64_t i = 0; i < count; ++i)
      sums(i, j) = sums(i, j) + term;
  }
  storeTile(kernel, sums, c, problem.accumulate);
  return kernel.kernel();
}

} // namespace lfc::codegen
