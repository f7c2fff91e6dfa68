// libcudart, as far as cuDNN's frontend uses it.

#include "test/device/mock/MockGpu.h"

#include <cuda_runtime_api.h>

cudaError_t cudaGetDevice(int *device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
  *properties = {};
  properties->major = lfc::test::mock::gpu.major;
  properties->minor = lfc::test::mock::gpu.minor;
  return cudaSuccess;
}
