// Products of blocks, a register tile at a time.

#pragma once

#include "runtime/device/host/vector/Vector.h"

namespace lfc::runtime::host {

/// The steps of k between two lines of lookahead, which keeps it below the pace of memory.
constexpr int64_t stepsPerFetch = 4;

[[gnu::always_inline]] static inline void fetchLine(Lookahead &ahead) {
  if (ahead.rowsLeft == 0)
    return;
  __builtin_prefetch(ahead.row + ahead.position, 0, 2);
  ahead.position += lineBytes;
  if (ahead.position >= ahead.rowBytes) {
    ahead.position = 0;
    ahead.row += ahead.strideBytes;
    --ahead.rowsLeft;
  }
}

/// `p` is one tile: Rows by at most Vectors x lanes. Its m is ignored.
template <int64_t Rows, int64_t Vectors, bool RowMajorA>
[[gnu::noinline]] static void multiplyTile(const BlockProduct &p, Lookahead &lookahead) {
  const int64_t aRowStride = RowMajorA ? p.aRowStride : 1;
  const int64_t aDepthStride = RowMajorA ? 1 : p.aDepthStride;
  const int64_t bRowStride = p.bRowStride, cRowStride = p.cRowStride;
  const float *a = p.a, *b = p.b;
  Floats sums[Rows][Vectors] = {};

  auto step = [&]() __attribute__((always_inline)) {
    Floats bRow[Vectors];
#pragma GCC unroll 4
    for (int64_t j = 0; j < Vectors; ++j)
      bRow[j] = load(b + j * lanes);
#pragma GCC unroll 8
    for (int64_t i = 0; i < Rows; ++i)
#pragma GCC unroll 4
      for (int64_t j = 0; j < Vectors; ++j)
        sums[i][j] += a[i * aRowStride] * bRow[j];
    a += aDepthStride;
    b += bRowStride;
  };
  auto stepBetweenFetches = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < stepsPerFetch; ++i)
      step();
  };

  int64_t left = p.k;
  const float *cRow = p.c;
  for (int64_t i = 0; i < Rows && left >= stepsPerFetch; ++i, left -= stepsPerFetch) {
    for (int64_t j = 0; j < Vectors * lanes; j += lineFloats)
      __builtin_prefetch(cRow + j, 0, 2);
    cRow += cRowStride;
    stepBetweenFetches();
  }
  Lookahead ahead = lookahead;
  for (; left >= stepsPerFetch; left -= stepsPerFetch) {
    fetchLine(ahead);
    stepBetweenFetches();
  }
  lookahead = ahead;
#pragma GCC unroll 1
  for (; left > 0; --left)
    step();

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
template <bool RowMajorA, int64_t Rows = tileRows, int64_t Vectors = tileVectors>
static void multiplyAnyTile(const BlockProduct &tile, Lookahead &lookahead) {
  if constexpr (Vectors > 1)
    if (tile.n <= (Vectors - 1) * lanes)
      return multiplyAnyTile<RowMajorA, Rows, Vectors - 1>(tile, lookahead);
  if constexpr (Rows > 1)
    if (tile.m < Rows)
      return multiplyAnyTile<RowMajorA, Rows - 1, Vectors>(tile, lookahead);
  multiplyTile<Rows, Vectors, RowMajorA>(tile, lookahead);
}

static inline void multiply(const BlockProduct &product) {
  Lookahead nothing[2];
  Lookahead *ahead = product.lookahead ? product.lookahead : nothing;
  BlockProduct tile = product;
  for (int64_t row = 0; row < product.m; row += tileRows) {
    tile.m = lesser(tileRows, product.m - row);
    tile.a = product.a + row * product.aRowStride;
    tile.b = product.b;
    for (int64_t column = 0; column < product.n; column += tileColumns) {
      tile.n = lesser(tileColumns, product.n - column);
      tile.c = product.c + row * product.cRowStride + column;
      tile.bias = product.bias ? product.bias + column : nullptr;
      Lookahead &next = ahead[ahead[0].rowsLeft == 0];
      if (product.aDepthStride == 1)
        multiplyAnyTile<true>(tile, next);
      else
        multiplyAnyTile<false>(tile, next);
      tile.b += product.bPanelStride;
    }
  }
}

} // namespace lfc::runtime::host
