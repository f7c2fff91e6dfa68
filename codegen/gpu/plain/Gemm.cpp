// The generated matmul: one tile of c for each block.

#include "codegen/gpu/plain/TileMatmul.h"

using namespace mlir;

namespace lfc::codegen {

GpuKernel emitGemmKernel(const KernelSite &site, const GemmProblem &problem) {
  int64_t rowAxis = problem.c.getRank() - 2, batch = rowAxis > 0 ? problem.c.getDimSize(0) : 1;
  int64_t rows = problem.c.getDimSize(rowAxis);
  int64_t columns = problem.c.getDimSize(rowAxis + 1);
  int64_t count = sumsPerSide(rows, columns, site.gpu, batch);
  int64_t extent = count * tileSide;
  int64_t rowTiles = ceilDiv(rows, extent);
  int64_t columnTiles = ceilDiv(columns, extent);

  SmallVector<MemRefType> operands = {problem.a, problem.b, problem.bias, problem.addend,
                                      problem.c};
  llvm::erase(operands, MemRefType());
  KernelBuilder kernel(site, operands, batch * rowTiles * columnTiles, tileThreads);

  // Blocks run along the shorter side first, so the larger operand is read from memory once.
  bool rowsFirst = rowTiles < columnTiles;
  auto [number, outer, inner] = delinearize(
      kernel.block(), {batch, std::max(rowTiles, columnTiles), std::min(rowTiles, columnTiles)});
  auto nextMatrix = [&](MemRefType type, bool transpose = false) {
    Matrix matrix{kernel.nextArgument(),    batch > 1 ? number * stridesOf(type)[0] : Expr(0),
                  type.getDimSize(rowAxis), type.getDimSize(rowAxis + 1),
                  stridesOf(type)[rowAxis], 1};
    return transpose ? matrix.transposed() : matrix;
  };
  Matrix a = nextMatrix(problem.a, problem.transposeA);
  Matrix b = nextMatrix(problem.b, problem.transposeB);
  Value bias = problem.bias ? kernel.nextArgument() : Value();
  std::optional<Matrix> addend =
      problem.addend ? std::optional(nextMatrix(problem.addend)) : std::nullopt;
  Matrix c = nextMatrix(problem.c);
  Value staging = matmulStaging(kernel, count);

  Tile sums{tileRows(kernel, (rowsFirst ? inner : outer) * extent, count),
            tileColumns(kernel, (rowsFirst ? outer : inner) * extent, count)};
  multiplyMatrices(kernel, sums, a, b, staging);
  if (problem.scale != 1)
    for (Expr &sum : sums.values)
      sum = sum * problem.scale;
  for (int64_t j = 0; (bias || addend) && j < count; ++j) {
    Expr column = min(sums.columns[j], columns - 1);
    for (int64_t i = 0; addend && i < count; ++i) {
      Expr place = addend->indexOf(min(sums.rows[i], rows - 1), column);
      sums(i, j) = sums(i, j) + widen(kernel.load(addend->array, place)) * problem.addendScale;
    }
    if (!bias)
      continue;
    Expr term = widen(kernel.load(bias, column));
    for (int64_t i = 0; i < count; ++i)
      sums(i, j) = sums(i, j) + term;
  }
  storeTile(kernel, sums, c, problem.accumulate);
  return kernel.kernel();
}

} // namespace lfc::codegen
