// Matmuls of bf16 pairs, for any dot-product instruction. Pairs are moved as if they were f32, by
// loads, shuffles and stores, which keep every bit.

#pragma once

#include "runtime/device/host/vector/Copy.h"
#include "runtime/device/host/vector/Multiply.h"

namespace lfc::runtime::host {

/// A bf16 from which a load reads pairs.
struct Pair {
  Bf16 first;
};

static inline Floats load(const Pair *source) {
  Floats pairs;
  __builtin_memcpy(&pairs, source, sizeof pairs);
  return pairs;
}

/// Reads `count` neighbours, at most a vector of pairs; the others are 0.
static inline Floats loadPairs(const Bf16 *source, int64_t count) {
  if (count >= 2 * lanes) [[likely]]
    return load(reinterpret_cast<const Pair *>(source));
  Floats pairs = {};
  __builtin_memcpy(&pairs, source, count * sizeof(Bf16));
  return pairs;
}

static inline void pairRows(Matrix source, float *panels, int64_t width, int64_t rows,
                            int64_t columns) {
  const auto *in = reinterpret_cast<const Bf16 *>(source.data);
  const int64_t panelFloats = (rows + 1) / 2 * width;
  // Both rows are read from end to end, as they may come from main memory.
  for (int64_t row = 0; row < rows; row += 2, panels += width) {
    const Bf16 *early = in + row * source.stride;
    float *out = panels;
    for (int64_t first = 0; first < columns; first += width, out += panelFloats)
      for (int64_t at = first, end = lesser(first + width, columns); at < end; at += lanes) {
        Words low = __builtin_bit_cast(Words, loadFirst(early + at, end - at)) >> 16, high = {};
        if (row + 1 < rows)
          high = __builtin_bit_cast(Words, loadFirst(early + source.stride + at, end - at));
        store(out + (at - first), __builtin_bit_cast(Floats, low | high));
      }
  }
}

static inline void copyPairs(Matrix source, Matrix target, int64_t rows, int64_t columns) {
  const auto *in = reinterpret_cast<const Bf16 *>(source.data);
  auto *out = reinterpret_cast<float *>(target.data);
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t at = 0; at < columns; at += 2 * lanes)
      storeFirst(out + row * target.stride + at / 2,
                 loadPairs(in + row * source.stride + at, columns - at), (columns - at + 1) / 2);
}

static inline void transposePairs(Matrix source, Matrix target, int64_t rows, int64_t columns) {
  const auto *in = reinterpret_cast<const Bf16 *>(source.data);
  auto *out = reinterpret_cast<float *>(target.data);
  for (int64_t row = 0; row < rows; row += lanes)
    for (int64_t column = 0; column < columns; column += 2 * lanes) {
      const Bf16 *corner = in + row * source.stride + column;
      float *mirrored = out + column / 2 * target.stride + row;
      if (row + lanes <= rows && column + 2 * lanes <= columns) {
        transposeWhole(reinterpret_cast<const Pair *>(corner), source.stride, mirrored,
                       target.stride);
        continue;
      }
      Floats square[lanes] = {};
      for (int64_t i = 0; i < lesser(lanes, rows - row); ++i)
        square[i] = loadPairs(corner + i * source.stride, columns - column);
      transposeSquare(square);
      for (int64_t j = 0; j < lesser(lanes, (columns - column + 1) / 2); ++j)
        storeFirst(mirrored + j * target.stride, square[j], rows - row);
    }
}

template <AddTerms AddPairs>
static constexpr PairRoutines pairRoutinesWith() {
  return {tileRows, tileColumns, multiply<AddPairs>, pairRows, copyPairs, transposePairs};
}

} // namespace lfc::runtime::host
