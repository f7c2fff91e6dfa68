#include "runtime/weights/Narrowing.h"

#include "runtime/options/Mxfp4.h"
#include "runtime/options/Nf4.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace lfc::runtime {

uint16_t roundToBf16(float value) { return dropBits(std::bit_cast<uint32_t>(value), 16); }

uint32_t encodeField(const PackedField &field, float value) {
  auto bits = std::bit_cast<uint32_t>(value);
  uint32_t size = bits & ~f32SignBit;
  int32_t code =
      std::clamp(static_cast<int32_t>(dropBits(size, field.droppedBits())) - field.base(),
                 field.isSigned || size == 0 ? 0 : 1, field.greatestCode());
  return static_cast<uint32_t>(code) << field.lowestBit | (bits & f32SignBit & field.mask());
}

float decodeField(const PackedField &field, uint32_t word) {
  uint32_t code = word >> field.lowestBit & field.greatestCode();
  uint32_t size = code == 0 ? 0 : (code + field.base()) << field.droppedBits();
  return std::bit_cast<float>(size | (word & f32SignBit & field.mask()));
}

SplitMaster splitMaster(float value) {
  if (std::abs(value) < std::numeric_limits<float>::min())
    return {};
  uint32_t bits = std::bit_cast<uint32_t>(value) + (1U << (masterDroppedBits - 1));
  return {static_cast<uint16_t>((bits + 0x8000) >> 16), bits >> masterDroppedBits & correctionMask};
}

float joinMaster(SplitMaster master) {
  int32_t difference = static_cast<int32_t>(master.correction << (32 - correctionBits)) >> 16;
  return std::bit_cast<float>((uint32_t{master.weight} << 16) + difference);
}

float largestMagnitude(std::span<const float> block) {
  float largest = 0;
  for (float value : block)
    largest = std::max(largest, std::abs(value));
  return largest;
}

uint32_t encodeNf4(std::span<const float, 8> values, float scale) {
  std::array<float, 8> scaled;
  for (size_t at = 0; at < values.size(); ++at)
    scaled[at] = scale == 0 ? 0 : values[at] / scale;
  std::array<uint32_t, 8> codes = {};
  for (size_t below = 0; below + 1 < nf4Values.size(); ++below)
    for (size_t at = 0; at < values.size(); ++at)
      codes[at] += scaled[at] > (nf4Values[below] + nf4Values[below + 1]) / 2;
  uint32_t word = 0;
  for (size_t at = 0; at < values.size(); ++at)
    word |= codes[at] << (4 * at);
  return word;
}

/// It brings the largest value to 4 or 6. That is a code doubled some times, and so are the others.
float mxfp4Scale(std::span<const float> block) {
  int exponent = 0;
  std::frexp(largestMagnitude(block), &exponent);
  return std::ldexp(1.0F, std::max(exponent - 3, -126));
}

uint32_t encodeMxfp4(std::span<const float, 8> values, float scale) {
  uint32_t word = 0;
  for (size_t at = 0; at < values.size(); ++at) {
    uint32_t code = std::signbit(values[at]) ? 8 : 0;
    for (size_t below = 0; below < 7; ++below)
      code += std::abs(values[at]) > mxfp4Values[below] * scale;
    word |= code << (4 * at);
  }
  return word;
}

} // namespace lfc::runtime
