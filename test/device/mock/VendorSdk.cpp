// Another vendor's driver, BLAS and collective library, in one file over the mock GPU. It has that
// vendor's names and numbers, and takes launch arguments in one way alone. Its modules come from
// test/python/vendor_compiler.py.

#include "test/device/Bf16.h"
#include "test/device/mock/MockGpu.h"

#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <span>
#include <thread>

namespace {

using namespace lfc::test;

#ifdef MUSA
constexpr int major = 2, minor = 2, plain = 111, transposed = 112, anyAlgorithm = 0;
#else
constexpr int major = 10, minor = 0, plain = 0, transposed = 1, anyAlgorithm = -1;
#endif
constexpr int f32 = 0, bf16 = 14, computeF32 = 68, invalid = 1;

bool isSet(const char *variable) { return std::getenv(variable) != nullptr; }

int start(unsigned flags) {
  mock::gpu.major = major, mock::gpu.minor = minor, mock::gpu.count = 2;
  // A real driver has a thread of its own, which takes the signals that the others block.
  std::thread([] {
    for (;;)
      pause();
  }).detach();
  return cuInit(flags);
}

[[maybe_unused]] int setDevice(int device) {
  CUcontext context = nullptr;
  return cuDevicePrimaryCtxRetain(&context, device) | cuCtxSetCurrent(context);
}

[[maybe_unused]] const char *nameOf(int) { return "mock failure"; }

int loadModule(void **module, const Elf64_Ehdr *image) {
  auto bytes = static_cast<ssize_t>(image->e_shoff + uint64_t{image->e_shnum} * image->e_shentsize);
  int file = memfd_create("kernels", MFD_CLOEXEC);
  if (write(file, image, bytes) != bytes)
    return invalid;
  *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  return *module ? 0 : invalid;
}

int findKernel(void **kernel, void *module, const char *name) {
  *kernel = dlsym(module, name);
  return *kernel ? 0 : invalid;
}

struct Kernel {
  size_t arguments;
  void (*run)(void *const *, int64_t blocks, int threads);
};

int launch(const Kernel *kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
           unsigned, unsigned, CUstream stream, void ***parameters, const uintptr_t *extras) {
  std::vector<void *> arguments(kernel->arguments);
  if (isSet("MOCK_SDK_TAKES_A_BUFFER")) {
    auto pointerIn = [&](int index) { return std::bit_cast<const size_t *>(extras[index]); };
    if (parameters || !extras || extras[0] != 1 || extras[2] != 2 || extras[4] != 3 ||
        *pointerIn(3) != std::span(arguments).size_bytes())
      return invalid;
    std::memcpy(static_cast<void *>(arguments.data()), pointerIn(1), *pointerIn(3));
  } else if (parameters && !extras) {
    for (void *&argument : arguments)
      argument = **parameters++;
  } else {
    return invalid;
  }
  mock::launch(stream, [=] { kernel->run(arguments.data(), blocks, static_cast<int>(threads)); });
  return 0;
}

struct Blas {
  CUstream stream = nullptr;
};

int createBlas(Blas **blas) { return *blas = new Blas, 0; }
int destroyBlas(Blas *blas) { return delete blas, 0; }
int setStream(Blas *blas, CUstream stream) { return blas->stream = stream, 0; }

/// Column-major, as stored.
struct Matrix {
  void *data;
  int type, rows, columns, leading;
  int64_t stride;

  bool isSound(int count) const {
    int64_t reach = (count - 1) * stride + int64_t{columns - 1} * leading + rows;
    return (type == f32 || type == bf16) && leading >= rows &&
           mock::isOnDevice(data, reach * (type == f32 ? 4 : 2));
  }
  int64_t indexOf(int batch, int row, int column) const {
    return batch * stride + int64_t{column} * leading + row;
  }
  float at(int batch, int row, int column) const {
    return readElement(data, indexOf(batch, row, column), type == bf16);
  }
};

int multiplyBatch(Blas *blas, int formA, int formB, int m, int n, int k, const float *alpha,
                  void *a, int typeA, int leadingA, int64_t strideA, void *b, int typeB,
                  int leadingB, int64_t strideB, const float *beta, void *c, int typeC,
                  int leadingC, int64_t strideC, int count, int compute, int algorithm) {
  bool turnA = formA == transposed, turnB = formB == transposed;
  Matrix left{a, typeA, turnA ? k : m, turnA ? m : k, leadingA, strideA};
  Matrix right{b, typeB, turnB ? n : k, turnB ? k : n, leadingB, strideB};
  Matrix result{c, typeC, m, n, leadingC, strideC};
  if ((!turnA && formA != plain) || (!turnB && formB != plain) || typeA != typeB ||
      compute != computeF32 || algorithm != anyAlgorithm || !left.isSound(count) ||
      !right.isSound(count) || !result.isSound(count))
    return invalid;
  // A planted fault, for the conformance suite to find.
  int used = count > 1 && isSet("MOCK_SDK_DROPS_A_MATRIX") ? count - 1 : count;
  mock::launch(blas->stream, [=, scale = *alpha, kept = *beta] {
    for (int batch = 0; batch < used; ++batch)
      for (int i = 0; i < m; ++i)
        for (int j = 0; j < n; ++j) {
          float sum = 0;
          for (int l = 0; l < k; ++l)
            sum += (turnA ? left.at(batch, l, i) : left.at(batch, i, l)) *
                   (turnB ? right.at(batch, j, l) : right.at(batch, l, j));
          writeElement(c, result.indexOf(batch, i, j), typeC == bf16,
                       scale * sum + (kept == 0 ? 0 : kept * result.at(batch, i, j)));
        }
  });
  return 0;
}

int multiply(Blas *blas, int formA, int formB, int m, int n, int k, const float *alpha, void *a,
             int typeA, int leadingA, void *b, int typeB, int leadingB, const float *beta, void *c,
             int typeC, int leadingC, int compute, int algorithm) {
  return multiplyBatch(blas, formA, formB, m, n, k, alpha, a, typeA, leadingA, 0, b, typeB,
                       leadingB, 0, beta, c, typeC, leadingC, 0, 1, compute, algorithm);
}

} // namespace

// NOLINTBEGIN(readability-identifier-naming, bugprone-macro-parentheses): the vendors' names
#define EXPORT(name, function)                                                                     \
  extern "C" void *find_##name() { return reinterpret_cast<void *>(&function); }                   \
  extern "C" [[gnu::ifunc("find_" #name)]] void name();

#ifdef MUSA
#define DRIVER(name, function) EXPORT(mu##name, function)
DRIVER(GetErrorString, cuGetErrorString)
DRIVER(DeviceTotalMem_v2, cuDeviceTotalMem)
DRIVER(DevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain)
DRIVER(DevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease)
DRIVER(CtxSetCurrent, cuCtxSetCurrent)
DRIVER(DeviceGetCount, cuDeviceGetCount)
DRIVER(MemAlloc_v2, cuMemAlloc)
DRIVER(MemFree_v2, cuMemFree)
DRIVER(MemAllocHost, cuMemAllocHost)
DRIVER(MemFreeHost, cuMemFreeHost)
DRIVER(MemsetD8Async, cuMemsetD8Async)
DRIVER(CtxGetStreamPriorityRange, cuCtxGetStreamPriorityRange)
DRIVER(EventCreate, cuEventCreate)
DRIVER(LaunchKernel, launch)
#else
#define DRIVER(name, function) EXPORT(mc##name, function)
DRIVER(GetErrorString, nameOf)
DRIVER(SetDevice, setDevice)
DRIVER(GetDeviceCount, cuDeviceGetCount)
DRIVER(Malloc, cuMemAlloc)
DRIVER(Free, cuMemFree)
DRIVER(MallocHost, cuMemAllocHost)
DRIVER(FreeHost, cuMemFreeHost)
DRIVER(MemsetAsync, cuMemsetD8Async)
DRIVER(DeviceGetStreamPriorityRange, cuCtxGetStreamPriorityRange)
DRIVER(EventCreateWithFlags, cuEventCreate)
DRIVER(ModuleLaunchKernel, launch)
#endif
DRIVER(Init, start)
DRIVER(DeviceGet, cuDeviceGet)
DRIVER(DeviceGetName, cuDeviceGetName)
DRIVER(DeviceGetAttribute, cuDeviceGetAttribute)
DRIVER(MemGetInfo, cuMemGetInfo)
DRIVER(MemcpyHtoDAsync, cuMemcpyHtoDAsync)
DRIVER(MemcpyDtoHAsync, cuMemcpyDtoHAsync)
DRIVER(MemcpyDtoDAsync, cuMemcpyDtoDAsync)
DRIVER(StreamCreateWithPriority, cuStreamCreateWithPriority)
DRIVER(StreamDestroy, cuStreamDestroy)
DRIVER(StreamSynchronize, cuStreamSynchronize)
DRIVER(StreamWaitEvent, cuStreamWaitEvent)
DRIVER(EventDestroy, cuEventDestroy)
DRIVER(EventRecord, cuEventRecord)
DRIVER(EventSynchronize, cuEventSynchronize)
DRIVER(EventElapsedTime, cuEventElapsedTime)
DRIVER(ModuleLoadData, loadModule)
DRIVER(ModuleUnload, dlclose)
DRIVER(ModuleGetFunction, findKernel)
DRIVER(blasCreate, createBlas)
DRIVER(blasDestroy, destroyBlas)
DRIVER(blasSetStream, setStream)
DRIVER(blasGemmEx, multiply)
DRIVER(blasGemmStridedBatchedEx, multiplyBatch)

#define COLLECTIVE(name) EXPORT(mccl##name, nccl##name)
COLLECTIVE(GetErrorString)
COLLECTIVE(GetLastError)
COLLECTIVE(GetUniqueId)
COLLECTIVE(CommInitRank)
COLLECTIVE(CommDestroy)
COLLECTIVE(CommAbort)
COLLECTIVE(GroupStart)
COLLECTIVE(GroupEnd)
COLLECTIVE(AllReduce)
COLLECTIVE(AllGather)
COLLECTIVE(ReduceScatter)
COLLECTIVE(Send)
COLLECTIVE(Recv)
// NOLINTEND(readability-identifier-naming, bugprone-macro-parentheses)
