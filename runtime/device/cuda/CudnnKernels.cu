#include "runtime/device/cuda/CudnnKernels.h"

namespace lfc::runtime::gpu {

#define LFC_KERNEL(name, Kernel)                                                                   \
  extern "C" __global__ __launch_bounds__(cudnnKernelThreads) void name(                           \
      const __grid_constant__ Kernel kernel) {                                                     \
    for (int phase = 0; phase < Kernel::phases; ++phase) {                                         \
      if (phase > 0)                                                                               \
        __syncthreads();                                                                           \
      kernel.run({phase, int64_t{blockIdx.x} * blockDim.x + threadIdx.x,                           \
                  int64_t{gridDim.x} * blockDim.x});                                               \
    }                                                                                              \
  }

LFC_KERNEL(listSamples, ListSamples)
LFC_KERNEL(maskSamples, MaskSamples)
LFC_KERNEL(measureCache, MeasureCache)
LFC_KERNEL(findSlopes, FindSlopes)
LFC_KERNEL(copyVectors, CopyVectors)

} // namespace lfc::runtime::gpu
