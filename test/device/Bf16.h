#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace lfc::test {

inline float readElement(const void *base, int64_t index, bool isBf16) {
  if (!isBf16)
    return static_cast<const float *>(base)[index];
  return std::bit_cast<float>(uint32_t{static_cast<const uint16_t *>(base)[index]} << 16);
}

inline void writeElement(void *base, int64_t index, bool isBf16, float value) {
  if (!isBf16) {
    static_cast<float *>(base)[index] = value;
    return;
  }
  int exponent = 0;
  float fraction = std::frexp(value, &exponent);
  float rounded = std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
  static_cast<uint16_t *>(base)[index] = std::bit_cast<uint32_t>(rounded) >> 16;
}

} // namespace lfc::test
