#include "test/ptx/Launch.h"

#include "test/ptx/Fault.h"
#include "test/ptx/TensorMap.h"

#include <bit>

namespace lfc::ptx {

void Launch::addTensorMap(const void *tensor, uint32_t elementBytes,
                          const std::vector<uint64_t> &sizes, const std::vector<uint64_t> &strides,
                          const std::vector<uint32_t> &box, uint32_t swizzleBytes) {
  if (box.size() != sizes.size() || strides.size() + 1 != sizes.size())
    throw Fault("a tensor map's sizes, strides and box differ in rank");
  struct alignas(64) Encoded {
    std::array<std::byte, 128> bytes;
  };
  auto map = std::make_shared<Encoded>();
  int unsignedType = std::countr_zero(elementBytes);
  int swizzle = swizzleBytes ? std::countr_zero(swizzleBytes / 16) : 0;
  std::vector<uint32_t> ones(sizes.size(), 1);
  if (const char *problem =
          encodeTensorMap(map.get(), unsignedType, sizes.size(), tensor, sizes.data(),
                          strides.data(), box.data(), ones.data(), 0, swizzle, 0, 0))
    throw Fault("the driver would refuse a tensor map: {}", problem);
  arguments.push_back(map.get());
  buffers.emplace_back(map->bytes);
  tensorMaps.push_back(std::move(map));
}

} // namespace lfc::ptx
