// Where a matmul's scales lie, as `Scales` in Artifact.fbs defines it.

#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <array>

namespace lfc::schema {

constexpr uint64_t scaleBlock = 128;

struct ScaleLayout {
  uint64_t count = 1;
  /// How many rows share a scale, and the strides between scales.
  uint64_t rows = 1, rowStride = 0, blockStride = 0, groupStride = 0;

  uint64_t indexOf(uint64_t group, uint64_t row, uint64_t block) const {
    return group * groupStride + row / rows * rowStride + block * blockStride;
  }
};

constexpr uint64_t scaleBlocksIn(uint64_t size) { return (size + scaleBlock - 1) / scaleBlock; }

/// Of a, and of b.
inline std::array<ScaleLayout, 2> scaleLayoutsOf(const Gemm &gemm) {
  auto padded = [](uint64_t size) { return (size + 3) / 4 * 4; };
  auto layoutOf = [&](const View &view, Scaling scaling) -> ScaleLayout {
    uint64_t rows = view.shape()->Get(0), blocks = scaleBlocksIn(view.shape()->Get(1));
    if (scaling == Scaling::Lines)
      return {blocks * padded(rows), 1, 1, padded(rows)};
    return {scaleBlocksIn(rows) * padded(blocks), scaleBlock, padded(blocks), 1};
  };
  Scaling scaling = gemm.scales()->scaling();
  if (scaling == Scaling::Tensor)
    return {};
  return {layoutOf(*gemm.a(), Scaling::Lines), layoutOf(*gemm.b(), scaling)};
}

inline std::array<ScaleLayout, 2> scaleLayoutsOf(const GroupedGemm &gemm) {
  const auto &a = *gemm.a()->shape(), &b = *gemm.b()->shape();
  uint64_t blocks = scaleBlocksIn(a[1]), each = scaleBlocksIn(b[1]) * scaleBlocksIn(b[2]);
  return {ScaleLayout{a[0] * blocks, 1, blocks, 1},
          ScaleLayout{b[0] * each, scaleBlock, blocks, 1, each}};
}

} // namespace lfc::schema
