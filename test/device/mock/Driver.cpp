// libcuda, but for Streams.cpp. A "cubin" here is a host module, and a kernel's threads are its
// work items.

#include "test/device/mock/MockGpu.h"

#include <cuda.h>
#include <dlfcn.h>

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

using namespace lfc::test::mock;

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names
struct CUctx_st {};
struct CUmod_st {
  void *library = nullptr;
};
// NOLINTEND(readability-identifier-naming)

namespace {

using Blocks = std::map<const char *, size_t>;
Blocks deviceBlocks, pinnedBlocks;
CUcontext primary = nullptr, current = nullptr;
int primaryUsers = 0;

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
  if (!valid || isCapturing(stream))
    return CUDA_ERROR_INVALID_VALUE;
  queue(stream, std::move(work));
  return CUDA_SUCCESS;
}

} // namespace

namespace lfc::test::mock {

Gpu gpu;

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
  return give(value,
              attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? gpu.major : gpu.minor);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  gpu.retainedCard = device;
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

CUresult cuMemGetInfo(size_t *free, size_t *total) { return give(free, *total = gpu.totalBytes); }

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  if (bytes > gpu.totalBytes)
    return CUDA_ERROR_OUT_OF_MEMORY;
  return give(address, std::bit_cast<CUdeviceptr>(allocate(deviceBlocks, bytes)));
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
  return queueIf(isOnDevice(source, bytes), stream, [=] { std::memcpy(target, source, bytes); });
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  if (std::memcmp(image, "\177ELF", 4) != 0)
    return CUDA_ERROR_INVALID_IMAGE;
  return give(module, create(CUmod_st{dlopen(TEST_KERNELS, RTLD_NOW)}));
}

CUresult cuModuleUnload(CUmodule module) { return takeBack(module); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = static_cast<CUfunction>(dlsym(module->library, name));
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gridX, unsigned gridY, unsigned gridZ,
                        unsigned blockX, unsigned blockY, unsigned blockZ, unsigned,
                        CUstream stream, void **parameters, void **extra) {
  if (gridY * gridZ * blockY * blockZ != 1 || blockX > 1024 || extra)
    return CUDA_ERROR_INVALID_VALUE;
  // Every kernel of Kernels.cpp takes two pointers.
  launch(stream,
         [=, x = *static_cast<void **>(parameters[0]), y = *static_cast<void **>(parameters[1])] {
           void *arguments[] = {x, y};
           reinterpret_cast<void (*)(void *const *, int64_t, int64_t)>(function)(
               arguments, 0, int64_t{gridX} * blockX);
         });
  return CUDA_SUCCESS;
}
