// Upper bounds on the scratch memory of a GPU's libraries. The compiler plans this much; the
// runtime picks among the algorithms that fit, and refuses the artifact at load if none does.

#pragma once

#include <cstdint>

namespace lfc::schema {

constexpr uint64_t gemmWorkspaceBytes = 32 << 20;
constexpr uint64_t attentionWorkspaceBytes = 4 << 20;

/// An f32 sum of dq, a copy of dk and dv for each query head, and two statistics a row.
constexpr uint64_t attentionGradWorkspaceBytes(uint64_t batch, uint64_t sequence, uint64_t heads,
                                               uint64_t size) {
  uint64_t rows = batch * heads * ((sequence + 127) / 128 * 128);
  uint64_t paddedSize = (size + 63) / 64 * 64;
  return rows * (paddedSize * (4 + 2 + 2) + 8) + attentionWorkspaceBytes;
}

} // namespace lfc::schema
