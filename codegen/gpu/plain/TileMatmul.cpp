#include "codegen/gpu/plain/TileMatmul.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

/// The padding spreads a column over the banks, and keeps each row aligned.
int64_t pitchFor(int64_t count) { return count * tileSide + 4; }

/// Rows in shared memory, each as long as one axis of a tile. A row is one step of the summed
/// dimension.
struct Staged {
  Value array;
  int64_t origin;
  TileAxis axis;

  Expr indexOf(Expr row, Expr offset) const { return offset + origin + row * pitchFor(axis.count); }

  /// This thread's part of a row.
  Exprs read(KernelBuilder &kernel, Expr row) const {
    Exprs values;
    for (int64_t n = 0; n < axis.count; n += axis.runLength())
      values.append(kernel.loadAligned(array, indexOf(row, axis.offset(n)), axis.runLength()));
    return values;
  }
};

/// Moves a matrix's rows to shared memory, a panel at a time, by way of registers.
class PanelStream {
public:
  PanelStream(KernelBuilder &kernel, const Matrix &matrix, const Staged &panel)
      : kernel(kernel), matrix(matrix), panel(panel), row(kernel.thread() / tileSide),
        column(kernel.thread() % tileSide) {
    // Neighbouring threads read neighbouring addresses.
    if (matrix.columnStride != 1)
      std::swap(row, column);
  }

  /// Only loads, at indices held inside the matrix: whatever used a value would wait for it.
  void fetch(Expr firstRow) {
    Expr sourceRow = min(row + firstRow, matrix.rows.last());
    fetched.clear();
    for (int64_t n = 0; n < panel.axis.count; ++n) {
      Expr sourceColumn = column + n * tileSide + panel.axis.start;
      if (matrix.columns.isRagged(panel.axis.extent()))
        sourceColumn = min(sourceColumn, matrix.columns.last());
      fetched.push_back(kernel.load(matrix.array, matrix.indexOf(sourceRow, sourceColumn)));
    }
  }

  void stage(Expr firstRow) {
    for (int64_t n = 0; n < panel.axis.count; ++n) {
      Expr value = widen(fetched[n]);
      if (matrix.rows.isRagged(panelDepth))
        value = select(row + firstRow < matrix.rows.value(), value, 0.0F);
      kernel.store(panel.array, panel.indexOf(row, column + n * tileSide), value);
    }
  }

  Exprs fetched;

private:
  KernelBuilder &kernel;
  Matrix matrix;
  Staged panel;
  Expr row, column;
};

/// Stages rows [begin, end) of all `streams` panel by panel, and has `consume` add each to `sums`.
void forEachPanel(KernelBuilder &kernel, Tile &sums, MutableArrayRef<PanelStream> streams,
                  Expr begin, Expr end, function_ref<void(Expr)> consume) {
  SmallVector<Exprs *> fetched;
  for (PanelStream &stream : streams) {
    stream.fetch(begin);
    fetched.push_back(&stream.fetched);
  }
  SmallVector<Exprs *> carried = fetched;
  carried.push_back(&sums.values);
  kernel.loop(begin, end, panelDepth, carried, [&](Expr first) {
    kernel.barrier();
    for (PanelStream &stream : streams)
      stream.stage(first);
    kernel.barrier();
    auto fetchNext = [&] {
      for (PanelStream &stream : streams)
        stream.fetch(first + panelDepth);
    };
    kernel.when(first + panelDepth < end, fetchNext, fetched);
    consume(first);
  });
}

/// Adds the outer products of `b`'s rows with as many of `a`'s, from `firstOfA` on.
void multiplyPanels(KernelBuilder &kernel, Tile &sums, const Staged &a, Expr firstOfA,
                    const Staged &b) {
  kernel.loop(0, panelDepth, 1, {&sums.values}, [&](Expr step) {
    Exprs left = a.read(kernel, step + firstOfA);
    Exprs right = b.read(kernel, step);
    for (int64_t i = 0; i < sums.rows.count; ++i)
      for (int64_t j = 0; j < sums.columns.count; ++j)
        sums(i, j) = multiplyAdd(left[i], right[j], sums(i, j));
  });
}

/// Runs `body` if the n-th position along `axis` is below `size`.
void whenInside(KernelBuilder &kernel, const TileAxis &axis, int64_t n, const MatrixSize &size,
                function_ref<void()> body) {
  if (size.isRagged(axis.extent()))
    kernel.when(axis[n] < size.value(), body);
  else
    body();
}

} // namespace

TileAxis tileRows(KernelBuilder &kernel, Expr start, int64_t count) {
  return {start, kernel.thread() / tileSide, count};
}

TileAxis tileColumns(KernelBuilder &kernel, Expr start, int64_t count) {
  return {start, kernel.thread() % tileSide, count};
}

Tile Tile::transposed() const {
  Tile result(columns, rows);
  for (int64_t i = 0; i < rows.count; ++i)
    for (int64_t j = 0; j < columns.count; ++j)
      result(j, i) = (*this)(i, j);
  return result;
}

int64_t stagingSize(int64_t rows, int64_t count) { return rows * pitchFor(count); }

int64_t sumsPerSide(int64_t rows, int64_t columns, const GpuDescription &gpu, int64_t matmuls) {
  // 8 x 8 halves the traffic to shared memory of 4 x 4, and is taken where that still leaves a
  // block for each multiprocessor.
  constexpr int64_t large = 8 * tileSide;
  bool fillsGpu = matmuls * ceilDiv(rows, large) * ceilDiv(columns, large) >= gpu.multiprocessors;
  return fillsGpu && std::min(rows, columns) > large / 2 ? 8 : 4;
}

Value matmulStaging(KernelBuilder &kernel, int64_t count) {
  return kernel.sharedArray(2 * stagingSize(panelDepth, count), kernel.ops().getF32Type());
}

void multiplyMatrices(KernelBuilder &kernel, Tile &sums, const Matrix &a, const Matrix &b,
                      Value staging) {
  Staged left{staging, 0, sums.rows};
  Staged right{staging, stagingSize(panelDepth, sums.rows.count), sums.columns};
  PanelStream streams[] = {{kernel, a.transposed(), left}, {kernel, b, right}};
  forEachPanel(kernel, sums, streams, 0, b.rows.value(),
               [&](Expr) { multiplyPanels(kernel, sums, left, 0, right); });
}

void multiplyTile(KernelBuilder &kernel, Tile &sums, const Tile &a, const Matrix &b,
                  Value tileStaging, Value staging) {
  Staged left{tileStaging, 0, sums.rows};
  Staged right{staging, 0, sums.columns};
  kernel.barrier();
  Tile flipped = a.transposed();
  int64_t run = a.rows.runLength();
  for (int64_t j = 0; j < a.columns.count; ++j)
    for (int64_t i = 0; i < a.rows.count; i += run)
      kernel.storeAligned(tileStaging, left.indexOf(a.columns.offset(j), a.rows.offset(i)),
                          ArrayRef(&flipped(j, i), run));

  PanelStream stream(kernel, b, right);
  Expr begin = a.columns.start;
  forEachPanel(kernel, sums, stream, begin, min(begin + a.columns.extent(), b.rows.value()),
               [&](Expr first) { multiplyPanels(kernel, sums, left, first - begin, right); });
}

void storeTile(KernelBuilder &kernel, const Tile &tile, const Matrix &matrix, bool accumulate) {
  auto columns = llvm::map_to_vector(llvm::seq(tile.columns.count),
                                     [&](int64_t j) { return tile.columns[j]; });
  for (int64_t i = 0; i < tile.rows.count; ++i)
    whenInside(kernel, tile.rows, i, matrix.rows, [&] {
      Expr row = tile.rows[i];
      for (int64_t j = 0; j < tile.columns.count; ++j)
        whenInside(kernel, tile.columns, j, matrix.columns, [&] {
          Expr index = matrix.indexOf(row, columns[j]);
          Expr value = tile(i, j);
          if (accumulate)
            value = value + widen(kernel.load(matrix.array, index));
          kernel.store(matrix.array, index, value);
        });
    });
}

} // namespace lfc::codegen
