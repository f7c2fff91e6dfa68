#include "runtime/weights/Narrowing.h"

#include "runtime/artifact/Nf4.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace lfc::runtime {
namespace {

uint32_t dropBits(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

} // namespace

uint16_t roundToBf16(float value) { return dropBits(std::bit_cast<uint32_t>(value), 16); }

uint16_t roundToF16(float value) {
  constexpr uint32_t infinity = 0x7C00, exponentShift = (127 - 15) << 23;
  float magnitude = std::abs(value);
  uint32_t bits = magnitude < 0x1p-14F
                      ? static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24F))
                      : dropBits(std::bit_cast<uint32_t>(magnitude) - exponentShift, 13);
  return (std::signbit(value) ? 0x8000 : 0) | std::min(bits, infinity);
}

float largestMagnitude(std::span<const float> block) {
  float largest = 0;
  for (float value : block)
    largest = std::max(largest, std::abs(value));
  return largest;
}

uint32_t encodeNf4(std::span<const float, 8> values, float scale) {
  using schema::nf4Values;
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

void roundToNf4(std::span<float> values) {
  float scale = 0;
  for (size_t first = 0; first + 8 <= values.size(); first += 8) {
    std::span<float> rest = values.subspan(first);
    if (first % schema::nf4BlockElements == 0)
      scale = largestMagnitude(rest.first(std::min<size_t>(schema::nf4BlockElements, rest.size())));
    uint32_t word = encodeNf4(rest.first<8>(), scale);
    for (size_t at = 0; at < 8; ++at)
      rest[at] = schema::nf4Values[word >> (4 * at) & 15] * scale;
  }
}

} // namespace lfc::runtime
