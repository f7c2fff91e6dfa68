#include "runtime/device/gpu/Kernels.h"

#include <limits>

namespace lfc::runtime::gpu {

Kernels::Kernels(const schema::Artifact &artifact, const Gpu &gpu)
    : artifact(artifact), gpu(gpu), modules(artifact.modules()->size()) {
  gpu.explainShortage([&] {
    for (uint32_t index = 0; index < modules.size(); ++index)
      if (!artifact.modules()->Get(index)->optional())
        moduleAt(index);
  });
}

Module Kernels::moduleAt(uint32_t index) {
  if (modules[index])
    return modules[index].get();
  const auto &code = *artifact.modules()->Get(index)->code();
  if (code.size() == 0)
    throw InputError("the vendor's compiler made no code of it");
  // The driver reads the ELF headers in place, and the artifact does not align them.
  std::vector<uint8_t> image(code.begin(), code.end());
  Module loaded = nullptr;
  if (Status result = driver.loadModule(&loaded, image.data()))
    throw InputError("the driver cannot load the artifact's kernels: {}; update it to match the "
                     "SDK that compiled them, or compile them again on this machine",
                     driver.describe(result));
  modules[index] = {loaded, driver.unloadModule};
  return loaded;
}

Function Kernels::functionOf(const schema::Kernel &kernel) {
  if (auto known = functions.find(&kernel); known != functions.end())
    return known->second;
  const char *name = kernel.name()->c_str();
  Function function = nullptr;
  if (Status result = driver.findKernel(&function, moduleAt(kernel.module_()), name))
    throw InputError("cannot find the artifact's kernel '{}': {}; compile it again", name,
                     driver.describe(result));
  if (constexpr uint64_t most = std::numeric_limits<int32_t>::max(); kernel.grid() > most)
    throw InputError(
        "the kernel '{}' has {} blocks, and a driver allows {}; lower micro_batch_size", name,
        kernel.grid(), most);
  if (kernel.shared_bytes() > 0 && driver.setKernelAttribute)
    if (Status result =
            driver.setKernelAttribute(function, driver.library.value("dynamic_shared_memory"),
                                      static_cast<int>(kernel.shared_bytes())))
      throw InputError("the {} does not give the kernel '{}' {} bytes of shared memory: {}; "
                       "compile with the target that `lfc targets` names for this machine",
                       gpu.info.name, name, kernel.shared_bytes(), driver.describe(result));
  return functions[&kernel] = function;
}

size_t Kernels::encode(const schema::Kernel &kernel, const schema::TensorMap &map,
                       uint64_t offset) {
  if (auto known = mapPlaces.find({&map, offset}); known != mapPlaces.end())
    return known->second;
  if (!driver.encodeTensorMap)
    throw InputError("the kernel '{}' takes a tensor map, and the description of {} has no "
                     "driver.symbols.encode_tensor_map; add it",
                     kernel.name()->string_view(), gpu.info.binding().target);
  constexpr int notInterleaved = 0, unswizzled = 0, fillsWithZeros = 0;
  std::array<uint64_t, 5> sizes = {}, strides = {};
  std::array<uint32_t, 5> box = {}, steps = {1, 1, 1, 1, 1};
  std::copy(map.sizes()->begin(), map.sizes()->end(), sizes.begin());
  std::copy(map.strides()->begin(), map.strides()->end(), strides.begin());
  std::copy(map.box()->begin(), map.box()->end(), box.begin());
  const Library &library = driver.library;
  int type = library.value(map.element_bytes() == 1   ? "map_u8"
                           : map.element_bytes() == 2 ? "map_bf16"
                                                      : "map_f32");
  int swizzle =
      map.swizzle() == 0 ? unswizzled : library.value(fmt::format("swizzle_{}", map.swizzle()));
  EncodedMap encoded = {};
  if (Status result =
          driver.encodeTensorMap(&encoded, type, map.sizes()->size(), gpu.at(offset), sizes.data(),
                                 strides.data(), box.data(), steps.data(), notInterleaved, swizzle,
                                 library.value("l2_promotion"), fillsWithZeros))
    throw InputError("the driver refuses the tensor map for argument {} of the kernel '{}': {}",
                     map.argument(), kernel.name()->string_view(), driver.describe(result));
  encodedMaps.push_back(encoded);
  return mapPlaces[{&map, offset}] = encodedMaps.size() - 1;
}

void Kernels::uploadTensorMaps() {
  if (!encodedMaps.empty())
    gpu.explainShortage(
        [&] { deviceMaps = gpu.makeConstant(std::as_bytes(std::span(encodedMaps))); });
}

Enqueue Kernels::prepare(const schema::Launch &launch) {
  const schema::Kernel &kernel = *artifact.kernels()->Get(launch.kernel());
  Function function = functionOf(kernel);
  std::vector<size_t> maps;
  if (kernel.tensor_maps())
    for (const schema::TensorMap *map : *kernel.tensor_maps())
      maps.push_back(encode(kernel, *map, launch.arguments()->Get(map->argument())));
  return [this, &launch, &kernel, function, maps] {
    std::vector<void *> addresses;
    addresses.reserve(launch.arguments()->size() + maps.size());
    for (uint64_t offset : *launch.arguments())
      addresses.push_back(gpu.at(offset));
    for (size_t place : maps)
      addresses.push_back(static_cast<EncodedMap *>(deviceMaps.get()) + place);
    driver.check(driver.launchWith(addresses, function, kernel.grid(), kernel.block(),
                                   kernel.shared_bytes(), gpu.stream()),
                 "launch " + kernel.name()->str());
  };
}

Enqueue Kernels::prepare(const schema::Launches &launches) {
  std::vector<Enqueue> all;
  for (const schema::Launch *launch : *launches.launches())
    all.push_back(prepare(*launch));
  return [all] {
    for (const Enqueue &enqueue : all)
      enqueue();
  };
}

} // namespace lfc::runtime::gpu
