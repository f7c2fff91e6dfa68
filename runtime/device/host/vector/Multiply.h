// Matmuls of blocks, a register tile at a time.

#pragma once

#include "runtime/device/host/vector/Vector.h"

namespace lfc::runtime::host {

/// The steps of k between two lines of lookahead, which keeps it below the pace of memory.
constexpr int64_t stepsPerFetch = 4;

/// These hold a value in a register, at this point of the program. Left to itself, the compiler
/// interleaves the steps of the inner loop and runs out of registers.
[[gnu::always_inline]] static inline void pin(const float *&pointer) {
  asm volatile("" : "+r"(pointer));
}

[[gnu::always_inline]] static inline void pin(Floats &value) {
#if defined(LFC_MODELS_AVX512)
  asm volatile("" : "+m"(value));
#elif defined(__x86_64__)
  asm volatile("" : "+v"(value) : : "memory");
#else
  asm volatile("" : "+w"(value) : : "memory");
#endif
}

/// A step of k: the sums, plus an element of a times each of b's.
using AddTerms = Floats(Floats sums, float a, Floats b);

[[gnu::always_inline]] static inline Floats addSingles(Floats sums, float a, Floats b) {
  return sums + a * b;
}

/// `p` is one tile: Rows by at most Vectors x lanes. Its m is ignored.
template <AddTerms Add, int64_t Rows, int64_t Vectors, bool RowMajorA>
[[gnu::noinline]] static void multiplyTile(const BlockMatmul &p, Lookahead &ahead) {
  const int64_t aRowStride = RowMajorA ? p.aRowStride : 1;
  const int64_t aDepthStride = RowMajorA ? 1 : p.aDepthStride;
  const int64_t bRowStride = p.bRowStride, cRowStride = p.cRowStride;
  // An address can add a stride to a pointer once or twice, so a pointer serves three rows.
  constexpr int64_t rowsPerPointer = RowMajorA ? 3 : Rows;
  constexpr int64_t pointers = (Rows + rowsPerPointer - 1) / rowsPerPointer;
  const float *a[pointers], *b = p.b;
  for (int64_t i = 0; i < pointers; ++i)
    a[i] = p.a + i * rowsPerPointer * aRowStride;
  Floats sums[Rows][Vectors] = {};

  auto advance = [&](int64_t steps) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int64_t step = 0; step < steps; ++step) {
      Floats bRow[Vectors];
#pragma GCC unroll 4
      for (int64_t j = 0; j < Vectors; ++j)
        bRow[j] = load(b + j * lanes);
#pragma GCC unroll 8
      for (int64_t i = 0; i < Rows; ++i) {
        float element =
            a[i / rowsPerPointer][i % rowsPerPointer * aRowStride + (RowMajorA ? step : 0)];
#pragma GCC unroll 4
        for (int64_t j = 0; j < Vectors; ++j)
          pin(sums[i][j] = Add(sums[i][j], element, bRow[j]));
      }
      pin(b += bRowStride);
      if (!RowMajorA)
        pin(a[0] += aDepthStride);
    }
#pragma GCC unroll 4
    for (int64_t i = 0; RowMajorA && i < pointers; ++i)
      pin(a[i] += steps);
  };

  int64_t left = p.k;
  const float *cRow = p.c;
#pragma GCC unroll 1
  for (int64_t i = 0; i < Rows && left >= stepsPerFetch; ++i, left -= stepsPerFetch) {
    for (int64_t j = 0; j < Vectors * lanes; j += lineFloats)
      __builtin_prefetch(cRow + j, 0, 2);
    cRow += cRowStride;
    advance(stepsPerFetch);
  }
  while (left >= stepsPerFetch && ahead.rowsLeft != 0) {
    const std::byte *line = ahead.row + ahead.position, *end = ahead.row + ahead.rowBytes;
    for (; left >= stepsPerFetch && line < end; left -= stepsPerFetch, line += lineBytes) {
      __builtin_prefetch(line, 0, 2);
      advance(stepsPerFetch);
    }
    ahead.position = line - ahead.row;
    if (line >= end)
      ahead.position = 0, ahead.row += ahead.strideBytes, --ahead.rowsLeft;
  }
  for (; left >= stepsPerFetch; left -= stepsPerFetch)
    advance(stepsPerFetch);
#pragma GCC unroll 1
  for (; left > 0; --left)
    advance(1);

  // A ragged tile goes through memory, which keeps calls away from the sums' registers.
  Floats ragged[Rows][Vectors];
  const bool isWhole = p.n == Vectors * lanes, accumulate = p.accumulate;
  const float *bias = p.bias;
  float *c = p.c;
  if (isWhole) [[likely]] {
#pragma GCC unroll 8
    for (int64_t i = 0; i < Rows; ++i, c += cRowStride)
#pragma GCC unroll 4
      for (int64_t j = 0; j < Vectors; ++j) {
        Floats sum = bias ? sums[i][j] + load(bias + j * lanes) : sums[i][j];
        store(c + j * lanes, accumulate ? sum + load(c + j * lanes) : sum);
      }
    return;
  }
#pragma GCC unroll 8
  for (int64_t i = 0; i < Rows; ++i)
#pragma GCC unroll 4
    for (int64_t j = 0; j < Vectors; ++j)
      ragged[i][j] = sums[i][j];
#pragma GCC unroll 1
  for (int64_t i = 0; i < Rows; ++i, c += cRowStride)
#pragma GCC unroll 1
    for (int64_t j = 0; j < p.n; ++j) {
      float sum = ragged[i][j / lanes][j % lanes];
      sum = bias ? sum + bias[j] : sum;
      c[j] = accumulate ? sum + c[j] : sum;
    }
}

/// Picks the smallest instance that covers the tile.
template <AddTerms Add, bool RowMajorA, int64_t Rows = tileRows, int64_t Vectors = tileVectors>
static void multiplyAnyTile(const BlockMatmul &tile, Lookahead &lookahead) {
  if constexpr (Vectors > 1)
    if (tile.n <= (Vectors - 1) * lanes)
      return multiplyAnyTile<Add, RowMajorA, Rows, Vectors - 1>(tile, lookahead);
  if constexpr (Rows > 1)
    if (tile.m < Rows)
      return multiplyAnyTile<Add, RowMajorA, Rows - 1, Vectors>(tile, lookahead);
  multiplyTile<Add, Rows, Vectors, RowMajorA>(tile, lookahead);
}

template <AddTerms Add>
static void multiply(const BlockMatmul &matmul) {
  Lookahead nothing;
  Lookahead &ahead = matmul.lookahead ? *matmul.lookahead : nothing;
  BlockMatmul tile = matmul;
  for (int64_t row = 0; row < matmul.m; row += tileRows) {
    tile.m = lesser(tileRows, matmul.m - row);
    tile.a = matmul.a + row * matmul.aRowStride;
    tile.b = matmul.b;
    for (int64_t column = 0; column < matmul.n; column += tileColumns) {
      tile.n = lesser(tileColumns, matmul.n - column);
      tile.c = matmul.c + row * matmul.cRowStride + column;
      tile.bias = matmul.bias ? matmul.bias + column : nullptr;
      if (matmul.aDepthStride == 1)
        multiplyAnyTile<Add, true>(tile, ahead);
      else
        multiplyAnyTile<Add, false>(tile, ahead);
      tile.b += matmul.bPanelStride;
    }
  }
}

} // namespace lfc::runtime::host
