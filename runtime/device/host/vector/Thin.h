// Matmuls with a few rows, as in generating a token. They read b where it lies, several of its
// rows at a time, since one stream alone does not keep memory busy.

#pragma once

#include "runtime/device/host/vector/Vector.h"

namespace lfc::runtime::host {

/// How far ahead of its loads a stream is fetched: about what memory delivers in its latency.
constexpr int64_t thinLeadBytes = 2048;

/// Finishes, in `Rows` rows of c, the columns that these rows of a transposed b stand for.
template <int64_t Rows, int64_t Streams, typename Element>
static void addDotProducts(const ThinMatmul &p, int64_t row, int64_t first, int64_t apart) {
  Floats sums[Rows][Streams] = {};
  const float *a = p.a + row * p.aRowStride;
  const Element *b = reinterpret_cast<const Element *>(p.b.data) + first * p.b.stride;
  const int64_t stride = apart * p.b.stride, aStride = p.aRowStride, k = p.k;
  auto addTerms = [&](int64_t at, auto loadOwn) {
    Floats weights[Streams];
#pragma GCC unroll 8
    for (int64_t j = 0; j < Streams; ++j) {
      weights[j] = loadOwn(b + j * stride + at);
      __builtin_prefetch(reinterpret_cast<const char *>(b + j * stride + at) + thinLeadBytes);
    }
#pragma GCC unroll 8
    for (int64_t i = 0; i < Rows; ++i) {
      Floats terms = loadOwn(a + i * aStride + at);
#pragma GCC unroll 8
      for (int64_t j = 0; j < Streams; ++j)
        sums[i][j] += terms * weights[j];
    }
  };
  int64_t at = 0;
  for (; at + lanes <= k; at += lanes)
    addTerms(at, [](const auto *source) { return load(source); });
  if (at < k) [[unlikely]]
    addTerms(at, [&](const auto *source) { return loadFirst(source, k - at); });
#pragma GCC unroll 8
  for (int64_t i = 0; i < Rows; ++i)
#pragma GCC unroll 8
    for (int64_t j = 0; j < Streams; ++j)
      p.c[(row + i) * p.cRowStride + first + j * apart] += sumOfLanes(sums[i][j]);
}

/// Adds to `Rows` rows of c the terms of these rows of b, in their order.
template <int64_t Rows, int64_t Streams, typename Element>
static void addScaledRows(const ThinMatmul &p, int64_t row, int64_t first) {
  float factors[Rows][Streams];
  for (int64_t i = 0; i < Rows; ++i)
    for (int64_t j = 0; j < Streams; ++j)
      factors[i][j] = p.a[(row + i) * p.aRowStride + first + j];
  const Element *b = reinterpret_cast<const Element *>(p.b.data) + first * p.b.stride;
  float *c = p.c + row * p.cRowStride;
  const int64_t n = p.n, bStride = p.b.stride, cStride = p.cRowStride;
  for (int64_t at = 0; at < n; at += lanes) {
    Floats weights[Streams];
#pragma GCC unroll 8
    for (int64_t j = 0; j < Streams; ++j)
      weights[j] = loadFirst(b + j * bStride + at, n - at);
    for (int64_t i = 0; i < Rows; ++i) {
      Floats sum = loadFirst(c + i * cStride + at, n - at);
#pragma GCC unroll 8
      for (int64_t j = 0; j < Streams; ++j)
        sum += factors[i][j] * weights[j];
      storeFirst(c + i * cStride + at, sum, n - at);
    }
  }
}

/// Calls `work.operator()<Rows>(row)` for runs of rows that cover `count`, the longest first.
template <int64_t Rows = tileRows, typename Work>
static inline void inRunsOfRows(int64_t count, const Work &work, int64_t row = 0) {
  for (; row + Rows <= count; row += Rows)
    work.template operator()<Rows>(row);
  if constexpr (Rows > 1)
    if (row < count)
      inRunsOfRows<Rows - 1>(count, work, row);
}

template <typename Element>
static void multiplyThinBy(const ThinMatmul &p) {
  if (p.transposesB) {
    const int64_t each = p.n / tileVectors;
    for (int64_t first = 0; first < each; ++first)
      inRunsOfRows(p.m, [&]<int64_t Rows>(int64_t row) {
        addDotProducts<Rows, tileVectors, Element>(p, row, first, each);
      });
    for (int64_t first = each * tileVectors; first < p.n; ++first)
      for (int64_t row = 0; row < p.m; ++row)
        addDotProducts<1, 1, Element>(p, row, first, 0);
    return;
  }
  constexpr int64_t streams = 8;
  int64_t first = 0;
  for (; first + streams <= p.k; first += streams)
    inRunsOfRows<4>(p.m, [&]<int64_t Rows>(int64_t row) {
      addScaledRows<Rows, streams, Element>(p, row, first);
    });
  for (; first < p.k; ++first)
    for (int64_t row = 0; row < p.m; ++row)
      addScaledRows<1, 1, Element>(p, row, first);
}

static inline void multiplyThin(const ThinMatmul &p) {
  p.b.isBf16 ? multiplyThinBy<Bf16>(p) : multiplyThinBy<float>(p);
}

} // namespace lfc::runtime::host
