// Copies that change a block's type or layout.

#pragma once

#include "runtime/device/host/vector/Vector.h"

#include <utility>

namespace lfc::runtime::host {

/// Calls `body` with a pointer of the matrix's element type.
template <typename Body>
static void withElements(Matrix matrix, const Body &body) {
  if (matrix.isBf16)
    body(reinterpret_cast<Bf16 *>(matrix.data));
  else
    body(reinterpret_cast<float *>(matrix.data));
}

static inline void copy(Matrix source, Matrix target, int64_t rows, int64_t columns) {
  withElements(source, [=](const auto *in) {
    withElements(target, [=](auto *out) {
      int64_t rest = columns % lanes, whole = columns - rest;
      for (int64_t row = 0; row < rows; ++row)
#pragma GCC unroll 4
        for (int64_t column = 0; column < whole; column += lanes)
          store(out + row * target.stride + column, load(in + row * source.stride + column));
      for (int64_t row = 0; row < rows && rest != 0; ++row)
        storeFirst(out + row * target.stride + whole,
                   loadFirst(in + row * source.stride + whole, rest), rest);
    });
  });
}

template <int First, int... Lane>
static inline Floats interleave(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * lanes)...);
}

/// Each perfect shuffle rotates the bits of an element's (row, column) number by one place.
[[gnu::always_inline]] static inline void transposeSquare(Floats (&square)[lanes]) {
  constexpr auto everyLane = std::make_integer_sequence<int, lanes>();
#pragma GCC unroll 4
  for (int64_t round = 1; round < lanes; round *= 2) {
    Floats shuffled[lanes];
#pragma GCC unroll 8
    for (int64_t row = 0; row < lanes / 2; ++row) {
      shuffled[2 * row] = interleave<0>(square[row], square[row + lanes / 2], everyLane);
      shuffled[2 * row + 1] =
          interleave<lanes / 2>(square[row], square[row + lanes / 2], everyLane);
    }
#pragma GCC unroll 16
    for (int64_t row = 0; row < lanes; ++row)
      square[row] = shuffled[row];
  }
}

template <typename In, typename Out>
static void transposeWhole(const In *in, int64_t inStride, Out *out, int64_t outStride) {
  Floats square[lanes];
#pragma GCC unroll 16
  for (int64_t row = 0; row < lanes; ++row)
    square[row] = load(in + row * inStride);
  transposeSquare(square);
#pragma GCC unroll 16
  for (int64_t column = 0; column < lanes; ++column)
    store(out + column * outStride, square[column]);
}

template <typename In, typename Out>
static void transposePart(const In *in, int64_t inStride, Out *out, int64_t outStride, int64_t rows,
                          int64_t columns) {
  Floats square[lanes] = {};
  for (int64_t row = 0; row < rows; ++row)
    square[row] = loadFirst(in + row * inStride, columns);
  transposeSquare(square);
  for (int64_t column = 0; column < columns; ++column)
    storeFirst(out + column * outStride, square[column], rows);
}

static inline void transpose(Matrix source, Matrix target, int64_t rows, int64_t columns) {
  withElements(source, [=](const auto *in) {
    withElements(target, [=](auto *out) {
      for (int64_t row = 0; row < rows; row += lanes)
        for (int64_t column = 0; column < columns; column += lanes) {
          const auto *corner = in + row * source.stride + column;
          auto *mirrored = out + column * target.stride + row;
          if (row + lanes <= rows && column + lanes <= columns)
            transposeWhole(corner, source.stride, mirrored, target.stride);
          else
            transposePart(corner, source.stride, mirrored, target.stride, lesser(lanes, rows - row),
                          lesser(lanes, columns - column));
        }
    });
  });
}

static inline void packPanels(Matrix source, float *panels, int64_t rows, int64_t columns) {
  withElements(source, [=](const auto *in) {
    // Each row is read from end to end, as it may come from main memory.
    for (int64_t row = 0; row < rows; ++row, in += source.stride) {
      float *out = panels + row * tileColumns;
      int64_t column = 0;
      for (; column + tileColumns <= columns; column += tileColumns, out += rows * tileColumns)
        for (int64_t i = 0; i < tileColumns; i += lanes)
          store(out + i, load(in + column + i));
      for (; column < columns; column += lanes, out += lanes)
        store(out, loadFirst(in + column, columns - column));
    }
  });
}

} // namespace lfc::runtime::host
