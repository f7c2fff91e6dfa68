// Matmuls with a few rows, as in generating a token. They read b where it lies, several of its
// rows at a time, since one stream alone does not keep memory busy.

#pragma once

#include "runtime/device/host/vector/Vector.h"

namespace lfc::runtime::host {

/// Finishes the columns of c from `first` on that these rows of a transposed b stand for.
template <int64_t Rows, int64_t Streams>
static void addDotProducts(const ThinMatmul &p, int64_t first, int64_t apart) {
  Floats sums[Rows][Streams] = {};
  const float *b = p.b + first * p.bRowStride;
  int64_t whole = p.k / lanes * lanes, stride = apart * p.bRowStride;
  for (int64_t at = 0; at < whole; at += lanes)
    for (int64_t j = 0; j < Streams; ++j) {
      Floats weights = load(b + j * stride + at);
      for (int64_t i = 0; i < Rows; ++i)
        sums[i][j] += load(p.a + i * p.aRowStride + at) * weights;
    }
  for (int64_t i = 0; i < Rows; ++i)
    for (int64_t j = 0; j < Streams; ++j) {
      float sum = 0;
      for (int64_t lane = 0; lane < lanes; ++lane)
        sum += sums[i][j][lane];
      for (int64_t at = whole; at < p.k; ++at)
        sum += p.a[i * p.aRowStride + at] * b[j * stride + at];
      p.c[i * p.cRowStride + first + j * apart] += sum;
    }
}

/// Adds to c the terms of these rows of b, in their order.
template <int64_t Rows, int64_t Streams>
static void addScaledRows(const ThinMatmul &p, int64_t first) {
  float factors[Rows][Streams];
  for (int64_t i = 0; i < Rows; ++i)
    for (int64_t j = 0; j < Streams; ++j)
      factors[i][j] = p.a[i * p.aRowStride + first + j];
  const float *b = p.b + first * p.bRowStride;
  float *c = p.c;
  const int64_t n = p.n, whole = n / lanes * lanes, bStride = p.bRowStride, cStride = p.cRowStride;
  for (int64_t at = 0; at < whole; at += lanes)
    for (int64_t i = 0; i < Rows; ++i) {
      Floats sum = load(c + i * cStride + at);
      for (int64_t j = 0; j < Streams; ++j)
        sum += factors[i][j] * load(b + j * bStride + at);
      store(c + i * cStride + at, sum);
    }
  for (int64_t at = whole; at < n; ++at)
    for (int64_t i = 0; i < Rows; ++i)
      for (int64_t j = 0; j < Streams; ++j)
        c[i * cStride + at] += factors[i][j] * b[j * bStride + at];
}

template <int64_t Rows = mostThinRows>
static void multiplyThin(const ThinMatmul &p) {
  if constexpr (Rows > 1)
    if (p.m < Rows)
      return multiplyThin<Rows - 1>(p);
  constexpr int64_t streams = 4;
  if (p.transposesB) {
    int64_t each = p.n / streams;
    for (int64_t row = 0; row < each; ++row)
      addDotProducts<Rows, streams>(p, row, each);
    for (int64_t row = each * streams; row < p.n; ++row)
      addDotProducts<Rows, 1>(p, row, 0);
    return;
  }
  int64_t row = 0;
  for (; row + 2 * streams <= p.k; row += 2 * streams)
    addScaledRows<Rows, 2 * streams>(p, row);
  for (; row < p.k; ++row)
    addScaledRows<Rows, 1>(p, row);
}

} // namespace lfc::runtime::host
