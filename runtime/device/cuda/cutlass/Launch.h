#pragma once

#include "runtime/device/cuda/cutlass/Groups.h"

#include <cstddef>
#include <cstring>
#include <vector>

namespace lfc::runtime::gpu {

struct Driver;

/// A kernel's launch, with one argument.
struct KernelLaunch {
  unsigned blocks = 0, threads = 0, sharedBytes = 0;
  std::vector<std::byte> argument;
  /// What it takes of the scratch memory that it was offered.
  size_t scratchBytes = 0;
  unsigned blockRows = 1; ///< the grid's second dimension
};

template <typename Object>
std::vector<std::byte> bytesOf(const Object &object) {
  std::vector<std::byte> bytes(sizeof object);
  std::memcpy(bytes.data(), &object, sizeof object);
  return bytes;
}

/// For the kernel of Sm90.cu that has the matmul's form.
KernelLaunch sm90Launch(const Driver &driver, const GroupedMatmul &matmul, void *scratch,
                        int multiprocessors);

} // namespace lfc::runtime::gpu
