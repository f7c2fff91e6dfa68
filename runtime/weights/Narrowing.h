// Rounding f32 weights and optimizer state to the formats that are stored.

#pragma once

#include "runtime/options/PackedState.h"

#include <cstdint>
#include <span>

namespace lfc::runtime {

/// Rounds to the nearest, and ties to even.
inline uint32_t dropBits(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

/// What is too large becomes infinite.
uint16_t roundToBf16(float value);

/// The nearest value's bits, in a word whose other fields are zero.
uint32_t encodeField(const PackedField &field, float value);
float decodeField(const PackedField &field, uint32_t word);

struct SplitMaster {
  uint16_t weight;
  uint32_t correction;
};

/// To the nearest. What is subnormal becomes zero.
SplitMaster splitMaster(float value);
float joinMaster(SplitMaster master);

/// The scale of one NF4 block.
float largestMagnitude(std::span<const float> block);
/// Eight values of a block with this scale, as the nearest codes.
uint32_t encodeNf4(std::span<const float, 8> values, float scale);

/// The same two for a block of values that MXFP4 holds, which they keep exactly.
float mxfp4Scale(std::span<const float> block);
uint32_t encodeMxfp4(std::span<const float, 8> values, float scale);

} // namespace lfc::runtime
