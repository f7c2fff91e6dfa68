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
      for (int64_t row = 0; row < rows; ++row)
        for (int64_t column = 0; column < columns; column += lanes)
          storeFirst(out + row * target.stride + column,
                     loadFirst(in + row * source.stride + column, columns - column),
                     columns - column);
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

template <int64_t Width>
static void packPanelsOf(Matrix source, float *panels, int64_t rows, int64_t columns) {
  int64_t whole = columns / Width;
  // Rows are read from end to end, as they may come from far away.
  for (int64_t row = 0; row < rows; ++row) {
    float *out = panels + row * Width;
    if (source.isBf16) {
      const Bf16 *in = reinterpret_cast<const Bf16 *>(source.data) + row * source.stride;
      for (int64_t column = 0; column < columns; column += Width, out += rows * Width)
        for (int64_t i = 0, count = lesser(Width, columns - column); i < count; i += lanes)
          storeFirst(out + i, loadFirst(in + column + i, count - i), count - i);
      continue;
    }
    const float *in = reinterpret_cast<const float *>(source.data) + row * source.stride;
    for (int64_t panel = 0; panel < whole; ++panel, in += Width, out += rows * Width)
      __builtin_memcpy(out, in, Width * sizeof(float));
    if (columns % Width != 0)
      __builtin_memcpy(out, in, columns % Width * sizeof(float));
  }
}

static inline void packPanels(Matrix source, float *panels, int64_t rows, int64_t columns,
                              int64_t width) {
  if (width == tileColumns)
    packPanelsOf<tileColumns>(source, panels, rows, columns);
  else
    packPanelsOf<tileRows>(source, panels, rows, columns);
}

} // namespace lfc::runtime::host
