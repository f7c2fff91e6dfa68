// The generated grouped matmul: one tile of c for each block, and no tile across two groups.

#include "codegen/gpu/RowGroups.h"
#include "codegen/gpu/plain/TileMatmul.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

/// The arguments of either kind of grouped matmul, and the views of them that a group has.
struct GroupedOperands {
  GroupedOperands(KernelBuilder &kernel, const GroupedGemmProblem &problem)
      : a(kernel.nextArgument()), b(kernel.nextArgument()),
        groups{kernel, kernel.nextArgument(), problem.offsets.getDimSize(0) - 1,
               problem.a.getDimSize(0)},
        c(kernel.nextArgument()) {}

  Value a, b;
  RowGroups groups;
  Value c;
};

/// Rows [begin, end) of a dense matrix. There is at least one.
Matrix rowsOf(Value array, MemRefType type, Expr begin, Expr end) {
  int64_t width = type.getDimSize(1);
  return {array, begin * width, MatrixSize::atRunTime(end - begin), width, width, 1};
}

/// One matrix of a dense [groups, m, n].
Matrix matrixOf(Value array, MemRefType type, Expr group) {
  int64_t m = type.getDimSize(1);
  int64_t n = type.getDimSize(2);
  return {array, group * (m * n), m, n, n, 1};
}

/// c[rows of g] = a[rows of g] x op(b[g]).
GpuKernel emitRowMatmuls(const KernelSite &site, const GroupedGemmProblem &problem) {
  int64_t groups = problem.b.getDimSize(0);
  int64_t rows = problem.c.getDimSize(0);
  int64_t columns = problem.c.getDimSize(1);
  int64_t count = sumsPerSide(ceilDiv(rows, groups), columns, site.gpu, groups);
  int64_t extent = count * tileSide;
  int64_t rowTiles = RowGroups::countTiles(rows, groups, extent);
  int64_t columnTiles = ceilDiv(columns, extent);

  KernelBuilder kernel(site, {problem.a, problem.b, problem.offsets, problem.c},
                       rowTiles * columnTiles, tileThreads);
  GroupedOperands operands(kernel, problem);
  Value staging = matmulStaging(kernel, count);
  auto [rowTile, columnTile] = delinearize(kernel.block(), {rowTiles, columnTiles});

  auto [group, begin, end, exists] = operands.groups.findTile(rowTile, extent);
  kernel.when(exists, [&] {
    Matrix a = rowsOf(operands.a, problem.a, begin, end);
    Matrix b = matrixOf(operands.b, problem.b, group);
    Tile sums{tileRows(kernel, 0, count), tileColumns(kernel, columnTile * extent, count)};
    multiplyMatrices(kernel, sums, a, problem.transposeB ? b.transposed() : b, staging);
    storeTile(kernel, sums, rowsOf(operands.c, problem.c, begin, end), problem.accumulate);
  });
  return kernel.kernel();
}

/// c[g] = a[rows of g]^T x b[rows of g] [+ c[g]]. A block sums all of its group's rows, in order.
GpuKernel emitRowSums(const KernelSite &site, const GroupedGemmProblem &problem) {
  int64_t groups = problem.c.getDimSize(0);
  int64_t rows = problem.c.getDimSize(1);
  int64_t columns = problem.c.getDimSize(2);
  int64_t count = sumsPerSide(rows, columns, site.gpu, groups);
  int64_t extent = count * tileSide;
  int64_t rowTiles = ceilDiv(rows, extent);
  int64_t columnTiles = ceilDiv(columns, extent);

  KernelBuilder kernel(site, {problem.a, problem.b, problem.offsets, problem.c},
                       groups * rowTiles * columnTiles, tileThreads);
  GroupedOperands operands(kernel, problem);
  Value staging = matmulStaging(kernel, count);
  auto [group, rowTile, columnTile] = delinearize(kernel.block(), {groups, rowTiles, columnTiles});

  Expr begin = operands.groups.firstRow(group);
  Expr end = operands.groups.firstRow(group + 1);
  Tile sums{tileRows(kernel, rowTile * extent, count),
            tileColumns(kernel, columnTile * extent, count)};
  auto multiply = [&] {
    Matrix a = rowsOf(operands.a, problem.a, begin, end);
    Matrix b = rowsOf(operands.b, problem.b, begin, end);
    multiplyMatrices(kernel, sums, a.transposed(), b, staging);
  };
  kernel.when(begin < end, multiply, {&sums.values});
  storeTile(kernel, sums, matrixOf(operands.c, problem.c, group), problem.accumulate);
  return kernel.kernel();
}

} // namespace

GpuKernel emitGroupedGemmKernel(const KernelSite &site, const GroupedGemmProblem &problem) {
  return problem.sumsRows ? emitRowSums(site, problem) : emitRowMatmuls(site, problem);
}

} // namespace lfc::codegen
