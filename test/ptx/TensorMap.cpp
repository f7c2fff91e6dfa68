#include "test/ptx/TensorMap.h"

#include <cstring>

namespace lfc::ptx {

const char *encodeTensorMap(void *map, int dataType, uint32_t rank, const void *address,
                            const uint64_t *sizes, const uint64_t *strides, const uint32_t *box,
                            const uint32_t *elementStrides, int interleave, int swizzle,
                            int l2Promotion, int outOfBoundsFill) {
  constexpr std::array<uint64_t, 13> elementBytes = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  if (dataType < 0 || dataType >= std::ssize(elementBytes))
    return "the data type is packed or unknown";
  if (interleave != 0 || outOfBoundsFill != 0)
    return "interleaving and NaN fill are not modelled";
  if (swizzle < 0 || swizzle > 3 || l2Promotion < 0 || l2Promotion > 3)
    return "the swizzle and the L2 promotion must be from 0 to 3";
  if (rank < 1 || rank > 5)
    return "the rank must be from 1 to 5";
  if (reinterpret_cast<uintptr_t>(map) % 64 != 0)
    return "the map must be aligned to 64 bytes";

  TensorMap encoded{.mark = TensorMap::encodedMark,
                    .address = reinterpret_cast<uintptr_t>(address),
                    .strides = {elementBytes[dataType]},
                    .rank = static_cast<uint16_t>(rank),
                    .swizzleBytes = static_cast<uint16_t>(16 << swizzle)};
  if (encoded.address % 16 != 0)
    return "the tensor must be aligned to 16 bytes";
  for (uint32_t axis = 0; axis < rank; ++axis) {
    if (sizes[axis] < 1 || sizes[axis] > uint64_t{1} << 32)
      return "a size must be from 1 to 2^32";
    if (box[axis] < 1 || box[axis] > 256)
      return "a size of the box must be from 1 to 256";
    if (elementStrides[axis] != 1)
      return "element strides other than 1 are not modelled";
    encoded.sizes[axis] = sizes[axis];
    encoded.box[axis] = box[axis];
    if (axis == 0)
      continue;
    encoded.strides[axis] = strides[axis - 1];
    if (encoded.strides[axis] % 16 != 0 || encoded.strides[axis] >= uint64_t{1} << 40)
      return "a stride must be a multiple of 16 bytes below 2^40";
  }
  uint64_t rowBytes = box[0] * encoded.strides[0];
  if (rowBytes % 16 != 0)
    return "a row of the box must be a multiple of 16 bytes";
  if (swizzle != 0 && rowBytes > encoded.swizzleBytes)
    return "a row of the box must not be longer than the swizzle";
  std::memset(map, 0, 128);
  std::memcpy(map, &encoded, sizeof encoded);
  return nullptr;
}

} // namespace lfc::ptx
