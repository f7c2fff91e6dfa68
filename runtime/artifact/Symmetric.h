// How a CPU computes a symmetric matmul: in bands of columns, each from the diagonal down.

#pragma once

#include <algorithm>
#include <cstdint>

namespace lfc::schema {

/// A wider band wastes more of its square on the diagonal, and a narrower one packs its left
/// operand more often. Each instruction set's register tile divides the unit.
constexpr int64_t symmetricBandWidth(int64_t side) {
  constexpr int64_t unit = 96;
  return side < 2 * unit ? side : unit * std::clamp<int64_t>(side / (8 * unit), 1, 4);
}

/// The share of the result's elements that those bands have.
constexpr double symmetricShare(int64_t side) {
  int64_t width = symmetricBandWidth(side), elements = 0;
  for (int64_t rows = side; rows > 0; rows -= width)
    elements += rows * std::min(width, rows);
  return static_cast<double>(elements) / static_cast<double>(side * side);
}

} // namespace lfc::schema
