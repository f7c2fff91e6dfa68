// libcuda, but for Streams.cpp. A "cubin" here is a host module, and a kernel's threads are its
// work items. The kernels of a fat binary are played by the test's stand-ins.

#include "test/device/mock/MockGpu.h"

#include "test/device/KernelTraits.h"

#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string_view>
#include <utility>

using namespace lfc::test::mock;

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names
struct CUctx_st {};
struct CUmod_st {
  void *library = nullptr;
  std::string_view fatBinary;
};
// NOLINTEND(readability-identifier-naming)

namespace {

using Blocks = std::map<const char *, size_t>;
Blocks deviceBlocks, pinnedBlocks;
/// The stand-ins that were found, and how much dynamic shared memory each may have.
std::map<CUfunction, unsigned> sharedLimits;
struct HostKernel {
  lfc::test::KernelTraits traits;
  unsigned sharedLimit = 48 << 10;
};
std::map<CUfunction, HostKernel> hostKernels;
CUcontext primary = nullptr, current = nullptr;
int primaryUsers = 0, fatBinaries = 0;

bool contains(const Blocks &blocks, const void *pointer, size_t bytes) {
  const auto *first = static_cast<const char *>(pointer);
  auto block = blocks.upper_bound(first);
  if (block == blocks.begin())
    return false;
  auto [start, size] = *std::prev(block);
  return first + bytes <= start + size;
}

void *allocate(Blocks &blocks, size_t bytes) {
  ++gpu.liveHandles, ++gpu.handlesMade;
  auto *memory = static_cast<char *>(std::aligned_alloc(256, (bytes + 255) / 256 * 256));
  blocks[memory] = bytes;
  return std::memset(memory, 0xff, bytes);
}

CUresult release(Blocks &blocks, void *memory) {
  finishAll();
  --gpu.liveHandles;
  blocks.erase(static_cast<char *>(memory));
  std::free(memory);
  return CUDA_SUCCESS;
}

template <typename Object, typename Value>
CUresult give(Object *result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}

template <typename Object>
CUresult takeBack(Object *object) {
  destroy(object);
  return CUDA_SUCCESS;
}

CUresult queueIf(bool valid, CUstream stream, std::function<void()> work) {
  if (!valid)
    return CUDA_ERROR_INVALID_VALUE;
  queue(stream, std::move(work));
  return CUDA_SUCCESS;
}

} // namespace

namespace lfc::test::mock {

Gpu gpu;
std::atomic<bool> linksAreBroken;

bool hasContext() { return current != nullptr; }

bool isOnDevice(const void *pointer, uint64_t bytes) {
  return contains(deviceBlocks, pointer, bytes);
}

} // namespace lfc::test::mock

CUresult cuInit(unsigned) {
  if (!gpu.driverWorks)
    return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
  return gpu.present ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult, const char **text) { return give(text, "mock failure"); }
CUresult cuDeviceGetCount(int *count) { return give(count, gpu.count); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) { return give(bytes, gpu.totalBytes); }

CUresult cuDeviceGetName(char *name, int length, CUdevice) {
  std::snprintf(name, length, "Mock GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    return give(value, gpu.multiprocessors);
  return give(value,
              attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? gpu.major : gpu.minor);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  gpu.retainedGpu = device;
  if (primaryUsers++ == 0)
    primary = create<CUctx_st>();
  return give(context, primary);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  if (--primaryUsers > 0)
    return CUDA_SUCCESS;
  current = nullptr;
  return takeBack(primary);
}

CUresult cuCtxSetCurrent(CUcontext context) { return give(&current, context); }

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  *total = gpu.totalBytes;
  return give(free, gpu.freeBytes.value_or(gpu.totalBytes));
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  if (bytes > gpu.totalBytes)
    return CUDA_ERROR_OUT_OF_MEMORY;
  gpu.lastAllocation = allocate(deviceBlocks, bytes);
  return give(address, std::bit_cast<CUdeviceptr>(gpu.lastAllocation));
}

CUresult cuMemFree(CUdeviceptr address) {
  return release(deviceBlocks, std::bit_cast<void *>(address));
}

CUresult cuMemAllocHost(void **memory, size_t bytes) {
  return give(memory, allocate(pinnedBlocks, bytes));
}

CUresult cuMemFreeHost(void *memory) { return release(pinnedBlocks, memory); }

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
  auto *target = std::bit_cast<void *>(address);
  return queueIf(isOnDevice(target, bytes), stream, [=] { std::memset(target, value, bytes); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr address, const void *source, size_t bytes, CUstream stream) {
  auto *target = std::bit_cast<void *>(address);
  return queueIf(isOnDevice(target, bytes) && contains(pinnedBlocks, source, bytes), stream,
                 [=] { std::memcpy(target, source, bytes); });
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr address, size_t bytes, CUstream stream) {
  auto *source = std::bit_cast<void *>(address);
  bool isPinned = contains(pinnedBlocks, target, bytes);
  CUresult result = queueIf(isOnDevice(source, bytes) && (isPinned || !isCapturing(stream)), stream,
                            [=] { std::memcpy(target, source, bytes); });
  // A copy to pageable memory returns only when it is done.
  return result != CUDA_SUCCESS || isPinned ? result : cuStreamSynchronize(stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  auto *target = std::bit_cast<void *>(to), *source = std::bit_cast<void *>(from);
  return queueIf(isOnDevice(target, bytes) && isOnDevice(source, bytes), stream,
                 [=] { std::memcpy(target, source, bytes); });
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  if (const auto *header = static_cast<const uint64_t *>(image);
      std::memcmp(image, "\x50\xed\x55\xba", 4) == 0) {
    ++fatBinaries;
    return give(module,
                create(CUmod_st{.fatBinary = {static_cast<const char *>(image), 16 + header[1]}}));
  }
  if (std::memcmp(image, "\177ELF", 4) != 0)
    return CUDA_ERROR_INVALID_IMAGE;
  return give(module, create(CUmod_st{dlopen(TEST_KERNELS, RTLD_NOW)}));
}

CUresult cuModuleUnload(CUmodule module) {
  if (!module->library && --fatBinaries == 0)
    sharedLimits.clear();
  return takeBack(module);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  if (!module->library) {
    if (module->fatBinary.find(".text." + std::string(name) + '\0') == std::string_view::npos)
      return CUDA_ERROR_NOT_FOUND;
    *function = reinterpret_cast<CUfunction>(&gpu.standIns.at(name));
    sharedLimits.try_emplace(*function, 48 << 10);
    return CUDA_SUCCESS;
  }
  *function = static_cast<CUfunction>(dlsym(module->library, name));
  if (!*function)
    return CUDA_ERROR_NOT_FOUND;
  const auto *traits = static_cast<const lfc::test::KernelTraits *>(
      dlsym(module->library, (std::string(name) + "Traits").c_str()));
  hostKernels[*function] = {traits ? *traits : lfc::test::KernelTraits()};
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int bytes) {
  int most = gpu.major == 9 || gpu.major == 10 ? 227 : gpu.major == 8 && gpu.minor == 0 ? 163 : 99;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || bytes > most << 10)
    return CUDA_ERROR_INVALID_VALUE;
  auto own = hostKernels.find(function);
  return give(own != hostKernels.end() ? &own->second.sharedLimit : &sharedLimits.at(function),
              bytes);
}

/// Checks what cuda.h requires.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  unsigned rowBytes = box[0] * (type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4
                                : type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1
                                                                        : 2);
  bool valid = gpu.major >= 9 && hasContext() && std::bit_cast<uintptr_t>(map) % 64 == 0 &&
               std::bit_cast<uintptr_t>(address) % 16 == 0 && isOnDevice(address, 1) &&
               rowBytes % 16 == 0 && (swizzle == 0 || rowBytes <= 16U << swizzle);
  for (unsigned axis = 0; axis < rank; ++axis)
    valid &= sizes[axis] > 0 && box[axis] <= 256 && steps[axis] > 0 &&
             (axis == 0 || strides[axis - 1] % 16 == 0);
  if (!valid)
    return CUDA_ERROR_INVALID_VALUE;
  std::vector<uint64_t> &seen = gpu.tensorMaps.emplace_back(1, type);
  seen.insert(seen.end(), sizes, sizes + rank);
  seen.insert(seen.end(), strides, strides + rank - 1);
  seen.insert(seen.end(), box, box + rank);
  seen.insert(seen.end(), {swizzle, fill});
  return give(map, CUtensorMap{{std::bit_cast<cuuint64_t>(address)}});
}

CUresult cuLaunchKernel(CUfunction function, unsigned gridX, unsigned gridY, unsigned gridZ,
                        unsigned blockX, unsigned blockY, unsigned blockZ, unsigned sharedBytes,
                        CUstream stream, void **parameters, void **extra) {
  if (gridZ * blockY * blockZ != 1 || blockX > 1024 || extra)
    return CUDA_ERROR_INVALID_VALUE;
  if (auto limit = sharedLimits.find(function); limit != sharedLimits.end()) {
    if (sharedBytes > limit->second)
      return CUDA_ERROR_INVALID_VALUE;
    launch(stream, (*reinterpret_cast<StandIn *>(function))({gridX * gridY, blockX, sharedBytes},
                                                            parameters[0]));
    return CUDA_SUCCESS;
  }
  // Every kernel of Kernels.cpp takes two pointers, and perhaps a tensor map.
  HostKernel kernel = hostKernels.at(function);
  std::array<void *, 3> arguments = {};
  for (int index = 0; index < 2 + kernel.traits.tensorMaps; ++index)
    arguments.at(index) = *static_cast<void **>(parameters[index]);
  if (sharedBytes > kernel.sharedLimit)
    return CUDA_ERROR_INVALID_VALUE;
  bool faults =
      kernel.traits.faults || sharedBytes < kernel.traits.sharedBytes ||
      (kernel.traits.tensorMaps > 0 && (!isOnDevice(arguments[2], sizeof(CUtensorMap)) ||
                                        std::bit_cast<uintptr_t>(arguments[2]) % 64 != 0));
  launch(stream, [=] {
    gpu.hasFaulted |= faults;
    gpu.clock += kernel.traits.seconds;
    if (!faults)
      reinterpret_cast<void (*)(void *const *, int64_t, int64_t)>(function)(
          arguments.data(), 0, int64_t{gridX} * blockX);
  });
  return CUDA_SUCCESS;
}
