// Rounding f32 weights to the formats that are stored or exported.

#pragma once

#include <cstdint>
#include <span>

namespace lfc::runtime {

/// Both round to the nearest, and ties to even. What is too large becomes infinite.
uint16_t roundToBf16(float value);
uint16_t roundToF16(float value);

/// The scale of one NF4 block.
float largestMagnitude(std::span<const float> block);
/// Eight values of a block with this scale, as the nearest codes.
uint32_t encodeNf4(std::span<const float, 8> values, float scale);
/// Leaves what a run decodes from these values, the first of which begins a block.
void roundToNf4(std::span<float> values);

} // namespace lfc::runtime
