#pragma once

#include "runtime/device/gpu/base/Gpu.h"

#include <array>
#include <map>

namespace lfc::runtime::gpu {

/// An artifact's own kernels on a GPU. It must outlive the launches that it prepares.
class Kernels {
public:
  /// An optional module is loaded only when a launch needs it.
  Kernels(const schema::Artifact &artifact, const Gpu &gpu);

  /// Both throw InputError if the driver does not take a kernel.
  Enqueue prepare(const schema::Launch &launch);
  Enqueue prepare(const schema::Launches &launches);

  /// Comes after the last `prepare`, and before the first launch.
  void uploadTensorMaps();
  /// What those take beside the arena.
  uint64_t allocatedBytes() const { return encodedMaps.size() * sizeof(EncodedMap); }

private:
  struct alignas(128) EncodedMap {
    std::array<std::byte, 128> bytes;
  };

  Module moduleAt(uint32_t index);
  Function functionOf(const schema::Kernel &kernel);
  /// Returns its place in `encodedMaps`.
  size_t encode(const schema::Kernel &kernel, const schema::TensorMap &map, uint64_t offset);

  const schema::Artifact &artifact;
  const Gpu &gpu;
  const Driver &driver = gpu.driver;
  std::vector<Owned<Module>> modules;
  std::map<const schema::Kernel *, Function> functions;
  std::vector<EncodedMap> encodedMaps;
  /// By the map and its argument's offset.
  std::map<std::pair<const schema::TensorMap *, uint64_t>, size_t> mapPlaces;
  Owned<void *> deviceMaps;
};

} // namespace lfc::runtime::gpu
