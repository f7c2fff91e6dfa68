// For each slice of k, a block packs that slice of b into the core's second-level cache, and
// streams strips of a past it.
//
// The register tiles fetch the next strip of a while they compute.

#include "runtime/device/host/Matmul.h"

#include "runtime/device/host/Machine.h"

#include <limits>

namespace lfc::runtime::host {
namespace {

/// In floats, each of which holds one term or a pair.
constexpr int64_t longestSlice = 384;
constexpr int64_t tallestBlock = 2048;
/// A transposed a is packed this many rows at a time, so that whole cache lines are read.
constexpr int64_t transposedStripRows = 48;
/// A packed slice shares the cache with the strips of a and c that stream past it.
constexpr int64_t slicePercentOfCache = 40;
/// In multiply-adds: what it costs to pack an element of b and to fetch one of a.
constexpr int64_t bCost = 24, aCost = 8;

/// `limit` is rounded down to units, but is at least one.
Division fewestParts(int64_t length, int64_t unit, int64_t limit) {
  int64_t parts = divideUp(divideUp(length, unit), std::max<int64_t>(1, limit / unit));
  return {length, unit, std::max<int64_t>(1, parts)};
}

int64_t widestBlock(int64_t sliceLength) {
  int64_t sliceFloats = coreCacheBytes() * slicePercentOfCache / 100 / sizeof(float);
  return sliceFloats / std::max<int64_t>(sliceLength, 128);
}

} // namespace

Matmul::Matmul(const MatmulProblem &problem, const VectorRoutines &routines)
    : routines(routines), pairs(problem.a.stored.isBf16 ? routines.pairs : nullptr), a(problem.a),
      b(problem.b), c(problem.c), bias(problem.bias), addend(problem.addend),
      accumulate(problem.accumulate), scale(problem.scale), addendScale(problem.addendScale),
      termsPerFloat(pairs ? 2 : 1), tileColumns(pairs ? pairs->tileColumns : routines.tileColumns),
      stripRows(a.isTransposed ? transposedStripRows
                : pairs        ? pairs->tileRows
                               : routines.tileRows),
      slices(fewestParts(problem.k, 16 * termsPerFloat, longestSlice * termsPerFloat)),
      rowBlocks(fewestParts(problem.m, stripRows, tallestBlock)),
      columnBlocks(fewestParts(problem.n, tileColumns, widestBlock(depthOf(slices.longest())))) {}

void Matmul::divideAmong(int threads) {
  const Division fewestRows = rowBlocks, fewestColumns = columnBlocks;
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

void Matmul::divideInto(int64_t leastBlocks) {
  auto canSplit = [](const Division &division) { return division.longest() > division.unit; };
  while (blocks() < leastBlocks && (canSplit(rowBlocks) || canSplit(columnBlocks))) {
    // Each further block of rows packs b again, and each further one of columns fetches a again.
    bool rowsAreCheaper = rowBlocks.longest() * aCost > columnBlocks.longest() * bCost;
    bool splitsRows = canSplit(rowBlocks) && (rowsAreCheaper || !canSplit(columnBlocks));
    ++(splitsRows ? rowBlocks : columnBlocks).parts;
  }
}

int64_t Matmul::scratchFloats(int64_t height, int64_t width, int64_t depth) const {
  return (width + stripRows) * depth + width + (sumsApart() ? height * width : 0);
}

int64_t Matmul::scratchFloats() const {
  return scratchFloats(rowBlocks.longest(), columnBlocks.longest(), depthOf(slices.longest()));
}

int64_t Matmul::mostScratchFloats() const {
  auto most = [](const Division &division, int64_t limit) {
    return roundUp(std::min(division.length, limit), division.unit);
  };
  return scratchFloats(most(rowBlocks, tallestBlock), most(columnBlocks, widestBlock(0)),
                       depthOf(most(slices, longestSlice * termsPerFloat)));
}

void Matmul::packB(Span slice, Span columns, float *panels) const {
  Matrix block = b.at(slice.begin, columns.begin);
  if (!b.isTransposed)
    return pairs ? pairs->pairRows(block, panels, tileColumns, slice.size, columns.size)
                 : routines.packPanels(block, panels, slice.size, columns.size);
  auto transpose = pairs ? pairs->transpose : routines.transpose;
  for (int64_t column = 0; column < columns.size; column += tileColumns)
    transpose(from(block, column, 0), matrixOf(panels + column * depthOf(slice.size), tileColumns),
              std::min(tileColumns, columns.size - column), slice.size);
}

/// Completes `matmul` with a strip of a, and runs it.
void Matmul::multiplyStrip(BlockMatmul matmul, Span rows, Span slice, float *scratch) const {
  Matrix strip = a.at(rows.begin, slice.begin);
  matmul.m = rows.size;
  if (a.isTransposed) {
    // In place, its elements would lie so far apart that they would crowd a few cache sets.
    if (pairs)
      pairs->pairRows(strip, scratch, stripRows, slice.size, rows.size);
    else
      routines.copy(strip, matrixOf(scratch, stripRows), slice.size, rows.size);
    matmul.a = scratch, matmul.aRowStride = 1, matmul.aDepthStride = stripRows;
  } else if (pairs) {
    pairs->copy(strip, matrixOf(scratch, matmul.k), rows.size, slice.size);
    matmul.a = scratch, matmul.aRowStride = matmul.k, matmul.aDepthStride = 1;
  } else {
    strip = widened(routines, strip, rows.size, slice.size, scratch, slice.size);
    matmul.a = floatsOf(strip), matmul.aRowStride = strip.stride, matmul.aDepthStride = 1;
  }
  (pairs ? pairs->multiply : routines.multiply)(matmul);
}

void Matmul::scaleAndAdd(Matrix sums, Span rows, Span columns, float *scratch) const {
  std::fill_n(scratch, columns.size, 0.0F);
  for (int64_t row = 0; row < rows.size; ++row) {
    if (addend.data)
      routines.copy(from(addend, rows.begin + row, columns.begin), matrixOf(scratch, 0), 1,
                    columns.size);
    std::transform(scratch, scratch + columns.size, floatsOf(from(sums, row, 0)),
                   floatsOf(from(sums, row, 0)),
                   [own = scale, other = addendScale](float term, float sum) {
                     return own * sum + other * term;
                   });
  }
}

void Matmul::compute(int64_t block, float *scratch) const {
  Span rows = rowsOf(block), columns = columnsOf(block);
  int64_t width = columnBlocks.longest(), depth = depthOf(slices.longest());
  float *panels = scratch, *strip = panels + width * depth, *wideBias = strip + stripRows * depth;

  // A bf16 result is summed in f32, and rounded once.
  Matrix result = from(c, rows.begin, columns.begin);
  Matrix sums = sumsApart() ? matrixOf(wideBias + width, width) : result;
  if (c.isBf16 && accumulate)
    routines.copy(result, sums, rows.size, columns.size);
  if (bias.data)
    routines.copy(from(bias, 0, columns.begin), matrixOf(wideBias, 0), 1, columns.size);

  auto stripOf = [&](Span whole, int64_t row) {
    return Span{whole.begin + row, std::min(stripRows, whole.size - row)};
  };
  for (int64_t index = 0; index < slices.parts; ++index) {
    Span slice = slices[index], nextSlice = slices[(index + 1) % slices.parts];
    // The next block is most likely this thread's too.
    int64_t nextBlock = index + 1 < slices.parts ? block : std::min(block + 1, blocks() - 1);
    packB(slice, columns, panels);
    for (int64_t row = 0; row < rows.size; row += stripRows) {
      Lookahead ahead = row + stripRows < rows.size
                            ? a.lookahead(stripOf(rows, row + stripRows), slice)
                            : a.lookahead(stripOf(rowsOf(nextBlock), 0), nextSlice);
      multiplyStrip({.n = columns.size,
                     .k = depthOf(slice.size),
                     .b = panels,
                     .bRowStride = tileColumns,
                     .bPanelStride = tileColumns * depthOf(slice.size),
                     .c = floatsOf(from(sums, row, 0)),
                     .cRowStride = sums.stride,
                     .accumulate = accumulate || index > 0,
                     .bias = bias.data && index == 0 ? wideBias : nullptr,
                     .lookahead = &ahead},
                    stripOf(rows, row), slice, strip);
    }
  }
  if (addend.data || scale != 1)
    scaleAndAdd(sums, rows, columns, wideBias);
  if (sumsApart())
    routines.copy(sums, result, rows.size, columns.size);
}

} // namespace lfc::runtime::host
