// A block's matmul, on which the generated matmuls and attention are built.
//
// The block's threads form a square, `tileSide` on a side. Together they hold a tile of f32 sums,
// each a small rectangle of it in registers. Operands pass through shared memory in panels of
// `panelDepth` rows, and the next panels are fetched while the present ones are multiplied. Global
// memory is read an element at a time, by neighbouring threads, so any size or alignment will do.

#pragma once

#include "codegen/gpu/KernelBuilder.h"
#include "codegen/gpu/plain/PlainKernels.h"

#include <optional>

namespace lfc::codegen {

constexpr int64_t tileSide = 16;
constexpr int64_t tileThreads = tileSide * tileSide;
constexpr int64_t panelDepth = tileSide;

/// How many rows or columns a matrix has: at least one.
class MatrixSize {
public:
  MatrixSize(int64_t size) : size(size), known(size) {}
  static MatrixSize atRunTime(Expr size) { return {size, std::nullopt}; }

  Expr value() const { return size; }
  Expr last() const { return known ? Expr(*known - 1) : size - 1; }
  /// Whether the last of the pieces of `extent` may be short.
  bool isRagged(int64_t extent) const { return !known || *known % extent != 0; }

private:
  MatrixSize(Expr size, std::optional<int64_t> known) : size(size), known(known) {}

  Expr size;
  std::optional<int64_t> known;
};

/// A strided matrix in global memory.
struct Matrix {
  mlir::Value array;
  Expr origin;
  MatrixSize rows, columns;
  int64_t rowStride, columnStride;

  Matrix transposed() const { return {array, origin, columns, rows, columnStride, rowStride}; }
  Expr indexOf(Expr row, Expr column) const {
    return origin + row * rowStride + column * columnStride;
  }
};

/// The rows, or the columns, of a tile that this thread holds. They come in runs, and neighbouring
/// threads hold neighbouring runs: a run is one wide read of shared memory, free of bank conflicts.
struct TileAxis {
  /// Where the tile starts in its matrix.
  Expr start;
  /// This thread's place along the axis, below `tileSide`.
  Expr place;
  int64_t count;

  int64_t extent() const { return count * tileSide; }
  int64_t runLength() const { return count % 4 == 0 ? 4 : count % 2 == 0 ? 2 : 1; }
  /// This thread's n-th row or column, within the tile and within the matrix.
  Expr offset(int64_t n) const {
    return place * runLength() + (n / runLength() * runLength() * tileSide + n % runLength());
  }
  Expr operator[](int64_t n) const { return offset(n) + start; }
};

/// The threads that share a tile's row are `tileSide` neighbouring lanes of one warp.
TileAxis tileRows(KernelBuilder &kernel, Expr start, int64_t count);
TileAxis tileColumns(KernelBuilder &kernel, Expr start, int64_t count);

struct Tile {
  /// A tile of zeros.
  Tile(TileAxis rows, TileAxis columns)
      : rows(rows), columns(columns), values(rows.count * columns.count, 0.0F) {}

  Expr &operator()(int64_t row, int64_t column) { return values[row * columns.count + column]; }
  Expr operator()(int64_t row, int64_t column) const {
    return values[row * columns.count + column];
  }
  Tile transposed() const;

  TileAxis rows, columns;
  Exprs values;
};

/// The f32 elements of shared memory for `rows` rows of a tile that has `count` columns a thread.
int64_t stagingSize(int64_t rows, int64_t count);

/// The rows and columns a thread holds, for `matmuls` results of `rows` x `columns`.
int64_t sumsPerSide(int64_t rows, int64_t columns, const GpuDescription &gpu, int64_t matmuls = 1);

/// The shared memory that `multiplyMatrices` needs where a thread holds `count` x `count` sums.
mlir::Value matmulStaging(KernelBuilder &kernel, int64_t count);

// The block calls these together. Each begins with a barrier, so `staging` is free between them.
// Sums that lie outside the result hold arbitrary values.

/// sums += a x b, with a panel of each in `staging`.
void multiplyMatrices(KernelBuilder &kernel, Tile &sums, const Matrix &a, const Matrix &b,
                      mlir::Value staging);

/// sums += a x (the rows of b that a's columns stand for), with all of a in `tileStaging` and a
/// panel of b in `staging`. a is zero where its columns pass b's last row.
void multiplyTile(KernelBuilder &kernel, Tile &sums, const Tile &a, const Matrix &b,
                  mlir::Value tileStaging, mlir::Value staging);

/// Stores the part of `tile` that lies inside `matrix`, added to what is there if `accumulate`.
void storeTile(KernelBuilder &kernel, const Tile &tile, const Matrix &matrix,
               bool accumulate = false);

} // namespace lfc::codegen
