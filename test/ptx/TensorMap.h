// TMA's tensor maps. The driver's encoding is secret, so this one is our own.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace lfc::ptx {

struct TensorMap {
  static constexpr uint64_t encodedMark = 0x70614d726f736e54;

  uint64_t mark;
  uint64_t address;
  /// Innermost first. Strides are in bytes, and the first is an element's size.
  std::array<uint64_t, 5> sizes, strides;
  std::array<uint16_t, 5> box;
  uint16_t rank;
  /// 16 stands for no swizzle.
  uint16_t swizzleBytes;
};
static_assert(sizeof(TensorMap) <= 128);

/// cuTensorMapEncodeTiled, with the values of its enums, into 128 bytes at `map`. Returns which of
/// cuda.h's rules the arguments break, or null. It also refuses what the interpreter does not
/// model: packed types, interleaving, element strides and NaN fill.
[[nodiscard]] const char *encodeTensorMap(void *map, int dataType, uint32_t rank,
                                          const void *address, const uint64_t *sizes,
                                          const uint64_t *strides, const uint32_t *box,
                                          const uint32_t *elementStrides, int interleave,
                                          int swizzle, int l2Promotion, int outOfBoundsFill);

/// Where a shared address lands under a swizzle of 32, 64 or 128 bytes, for TMA and wgmma alike:
/// the number of its 16-byte chunk is XORed with that of its 128-byte line.
inline uint32_t swizzled(uint32_t address, uint32_t swizzleBytes) {
  return address ^ (address >> 3 & (swizzleBytes - 16));
}

} // namespace lfc::ptx
