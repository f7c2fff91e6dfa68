// A matmul, divided into blocks of c that threads compute on their own.
//
// The order of each element's sum depends on k alone, so the result does not depend on how c is
// divided.

#pragma once

#include "runtime/device/host/Matrix.h"
#include "runtime/device/host/Workers.h"

#include <algorithm>

namespace lfc::runtime::host {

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

/// c = a x b [+ bias] [+ c], or scale x a x b [+ addendScale x addend], where c is m by n. k may be
/// 0.
struct MatmulProblem {
  int64_t m, n, k;
  Operand a, b;
  Matrix c, bias;
  bool accumulate;
  Matrix addend;
  float scale = 1, addendScale = 1;
};

/// Allocates nothing, so it can be made during a step.
class Matmul {
public:
  /// Starts with the fewest blocks that the caches allow.
  Matmul(const MatmulProblem &problem, const VectorRoutines &routines);

  /// For a matmul that has the threads to itself: picks the division whose busiest thread has
  /// least to do.
  void divideAmong(int threads);
  /// For one that shares them with others: makes at least this many blocks, if c has the tiles.
  void divideInto(int64_t leastBlocks);
  /// As another of the same sizes.
  void divideLike(const Matmul &other) {
    std::tie(rowBlocks, columnBlocks) = std::tie(other.rowBlocks, other.columnBlocks);
  }

  int64_t blocks() const { return rowBlocks.parts * columnBlocks.parts; }
  int64_t scratchFloats() const;
  /// Enough for any matmul of this n whose m and k are no greater, however it is divided.
  int64_t mostScratchFloats() const;
  void compute(int64_t block, float *scratch) const;

private:
  Span rowsOf(int64_t block) const { return rowBlocks[block / columnBlocks.parts]; }
  Span columnsOf(int64_t block) const { return columnBlocks[block % columnBlocks.parts]; }
  /// Whether the sums are finished in scratch memory, and not in c.
  bool sumsApart() const { return c.isBf16 || addend.data || scale != 1; }
  /// The floats that so many terms are packed into.
  int64_t depthOf(int64_t terms) const { return divideUp(terms, termsPerFloat); }
  void scaleAndAdd(Matrix sums, Span rows, Span columns, float *scratch) const;
  int64_t scratchFloats(int64_t height, int64_t width, int64_t depth) const;
  void packB(Span slice, Span columns, float *panels) const;
  void multiplyStrip(BlockMatmul matmul, Span rows, Span slice, float *scratch) const;

  const VectorRoutines &routines;
  /// Null unless the operands are bf16, and are multiplied as that.
  const PairRoutines *pairs;
  Operand a, b;
  Matrix c, bias, addend;
  bool accumulate;
  float scale, addendScale;
  int64_t termsPerFloat, tileColumns, stripRows;
  Division slices, rowBlocks, columnBlocks;
};

} // namespace lfc::runtime::host
