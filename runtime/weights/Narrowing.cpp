#include "runtime/weights/Narrowing.h"

#include "runtime/options/Nf4.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace lfc::runtime {

uint16_t roundToBf16(float value) { return dropBits(std::bit_cast<uint32_t>(value), 16); }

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

} // namespace lfc::runtime
