// A work item is a block of c. For each slice of k, it packs that slice of b into the core's
// second-level cache, and streams strips of a past it.
//
// The register tiles fetch the next strip of a while they compute.
//
// The slices depend on k alone, so the result does not depend on how c is divided.

#include "runtime/device/host/Gemm.h"

#include "runtime/device/host/Machine.h"
#include "runtime/device/host/Matrix.h"

#include <algorithm>
#include <chrono>
#include <limits>

namespace lfc::runtime::host {
namespace {

constexpr int64_t longestSlice = 384;
constexpr int64_t tallestBlock = 2048;
/// A transposed a is packed this many rows at a time, so that whole cache lines are read.
constexpr int64_t transposedStripRows = 48;
/// A packed slice shares the cache with the strips of a and c that stream past it.
constexpr int64_t slicePercentOfCache = 40;

struct Span {
  int64_t begin, size;
};

/// A length cut into nearly equal parts, each a multiple of `unit` but for the last.
struct Division {
  int64_t length = 0, unit = 1, parts = 1;

  Span operator[](int64_t part) const {
    int64_t units = divideUp(length, unit), begin = units * part / parts * unit;
    return {begin, std::min(length, units * (part + 1) / parts * unit) - begin};
  }
  int64_t longest() const { return divideUp(divideUp(length, unit), parts) * unit; }
};

/// `limit` is rounded down to units, but is at least one.
Division divideInto(int64_t length, int64_t unit, int64_t limit) {
  return {length, unit, divideUp(divideUp(length, unit), std::max<int64_t>(1, limit / unit))};
}

/// A matrix that may be stored transposed.
struct Operand {
  Matrix stored;
  bool isTransposed;

  Matrix at(int64_t row, int64_t column) const {
    return isTransposed ? from(stored, column, row) : from(stored, row, column);
  }
  Lookahead lookahead(Span rows, Span columns) const {
    return {.row = at(rows.begin, columns.begin).data,
            .rowBytes = (isTransposed ? rows : columns).size * elementBytes(stored),
            .strideBytes = stored.stride * elementBytes(stored),
            .rowsLeft = (isTransposed ? columns : rows).size};
  }
};

class Gemm final : public Command {
public:
  Gemm(const schema::Gemm &gemm, const Context &context)
      : routines(context.routines), a{matrixOf(*gemm.a(), context.arena), gemm.transpose_a()},
        b{matrixOf(*gemm.b(), context.arena), gemm.transpose_b()},
        c(matrixOf(*gemm.c(), context.arena)),
        bias(gemm.bias() ? matrixOf(*gemm.bias(), context.arena) : Matrix()),
        accumulate(gemm.accumulate()),
        stripRows(a.isTransposed ? transposedStripRows : routines.tileRows),
        slices(divideInto(gemm.a()->shape()->Get(a.isTransposed ? 0 : 1), 16, longestSlice)) {
    divideResult(gemm.c()->shape()->Get(0), gemm.c()->shape()->Get(1), context.threads);
  }

  int64_t scratchFloats() const override {
    int64_t width = columnBlocks.longest();
    return (width + stripRows) * slices.longest() + width +
           (c.isBf16 ? rowBlocks.longest() * width : 0);
  }

  void run(Workers &workers) const override {
    workers.forEach(items(), [&](int64_t item, float *scratch) { computeBlock(item, scratch); });
  }

private:
  int64_t items() const { return rowBlocks.parts * columnBlocks.parts; }
  Span rowsOf(int64_t item) const { return rowBlocks[item / columnBlocks.parts]; }
  Span columnsOf(int64_t item) const { return columnBlocks[item % columnBlocks.parts]; }

  /// Picks the division whose busiest thread has least to do.
  void divideResult(int64_t m, int64_t n, int threads) {
    // In multiply-adds: what it costs to pack an element of b and to fetch one of a.
    constexpr int64_t bCost = 24, aCost = 8;
    int64_t sliceFloats = coreCacheBytes() * slicePercentOfCache / 100 / sizeof(float);
    Division fewestRows = divideInto(m, stripRows, tallestBlock);
    Division fewestColumns =
        divideInto(n, routines.tileColumns, sliceFloats / std::max<int64_t>(slices.longest(), 128));
    int64_t least = std::numeric_limits<int64_t>::max();
    auto finer = [&](const Division &division, const Division &fewest) {
      return division.parts < fewest.parts + threads &&
             division.parts <= divideUp(division.length, division.unit);
    };
    for (Division rows = fewestRows; finer(rows, fewestRows); ++rows.parts)
      for (Division columns = fewestColumns; finer(columns, fewestColumns); ++columns.parts) {
        int64_t rounds = divideUp(rows.parts * columns.parts, threads);
        // Over several rounds, the longer and the shorter parts even out.
        auto extent = [&](const Division &division) {
          return (division.longest() + (rounds - 1) * division.length / division.parts) / rounds;
        };
        int64_t cost = rounds * (extent(rows) + bCost) * (extent(columns) + aCost);
        if (cost < least)
          least = cost, rowBlocks = rows, columnBlocks = columns;
      }
  }

  void packB(Span slice, Span columns, float *panels) const {
    int64_t width = routines.tileColumns;
    if (!b.isTransposed) {
      routines.packPanels(b.at(slice.begin, columns.begin), panels, slice.size, columns.size);
      return;
    }
    for (int64_t column = 0; column < columns.size; column += width)
      routines.transpose(b.at(slice.begin, columns.begin + column),
                         matrixOf(panels + column * slice.size, width),
                         std::min(width, columns.size - column), slice.size);
  }

  /// Completes `product` with a strip of a, and runs it.
  void multiplyStrip(BlockProduct product, Span rows, Span slice, float *scratch) const {
    Matrix strip = a.at(rows.begin, slice.begin);
    product.m = rows.size;
    if (a.isTransposed) {
      // In place, its elements would lie so far apart that they would crowd a few cache sets.
      routines.copy(strip, matrixOf(scratch, stripRows), slice.size, rows.size);
      product.a = scratch, product.aRowStride = 1, product.aDepthStride = stripRows;
    } else {
      strip = widened(routines, strip, rows.size, slice.size, scratch, slice.size);
      product.a = floatsOf(strip), product.aRowStride = strip.stride, product.aDepthStride = 1;
    }
    routines.multiply(product);
  }

  void computeBlock(int64_t item, float *scratch) const {
    Span rows = rowsOf(item), columns = columnsOf(item);
    int64_t width = columnBlocks.longest();
    float *panels = scratch, *strip = panels + width * slices.longest();
    float *wideBias = strip + stripRows * slices.longest();

    // A bf16 result is summed in f32, and rounded once.
    Matrix result = from(c, rows.begin, columns.begin);
    Matrix sums = c.isBf16 ? matrixOf(wideBias + width, width) : result;
    if (c.isBf16 && accumulate)
      routines.copy(result, sums, rows.size, columns.size);
    if (bias.data)
      routines.copy(from(bias, 0, columns.begin), matrixOf(wideBias, 0), 1, columns.size);

    auto stripOf = [&](Span block, int64_t row) {
      return Span{block.begin + row, std::min(stripRows, block.size - row)};
    };
    for (int64_t index = 0; index < slices.parts; ++index) {
      Span slice = slices[index], nextSlice = slices[(index + 1) % slices.parts];
      // The next item is most likely this thread's too.
      int64_t nextItem = index + 1 < slices.parts ? item : std::min(item + 1, items() - 1);
      packB(slice, columns, panels);
      for (int64_t row = 0; row < rows.size; row += stripRows) {
        Lookahead ahead = row + stripRows < rows.size
                              ? a.lookahead(stripOf(rows, row + stripRows), slice)
                              : a.lookahead(stripOf(rowsOf(nextItem), 0), nextSlice);
        multiplyStrip({.n = columns.size,
                       .k = slice.size,
                       .b = panels,
                       .bRowStride = routines.tileColumns,
                       .bPanelStride = routines.tileColumns * slice.size,
                       .c = floatsOf(from(sums, row, 0)),
                       .cRowStride = sums.stride,
                       .accumulate = accumulate || index > 0,
                       .bias = bias.data && index == 0 ? wideBias : nullptr,
                       .lookahead = &ahead},
                      stripOf(rows, row), slice, strip);
      }
    }
    if (c.isBf16)
      routines.copy(sums, result, rows.size, columns.size);
  }

  const VectorRoutines &routines;
  Operand a, b;
  Matrix c, bias;
  bool accumulate;
  int64_t stripRows;
  Division slices, rowBlocks, columnBlocks;
};

} // namespace

std::unique_ptr<Command> prepareGemm(const schema::Gemm &gemm, const Context &context) {
  return std::make_unique<Gemm>(gemm, context);
}

double measurePeakFlops(const VectorRoutines &routines, Workers &workers) {
  constexpr int64_t depth = 96, widest = 48, repeats = 256, trials = 16;
  int64_t m = routines.tileRows, n = routines.tileColumns, items = 4 * int64_t{workers.size()};
  double best = 0;
  for (int trial = 0; trial < trials; ++trial) {
    auto start = std::chrono::steady_clock::now();
    workers.forEach(items, [&](int64_t, float *) {
      alignas(64) float operands[depth * widest] = {}, sums[widest * widest];
      for (int64_t repeat = 0; repeat < repeats; ++repeat)
        routines.multiply({.m = m,
                           .n = n,
                           .k = depth,
                           .a = operands,
                           .aRowStride = depth,
                           .aDepthStride = 1,
                           .b = operands,
                           .bRowStride = n,
                           .bPanelStride = 0,
                           .c = sums,
                           .cRowStride = n});
    });
    std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2.0 * m * n * depth * repeats * items / elapsed.count());
  }
  return best;
}

} // namespace lfc::runtime::host
