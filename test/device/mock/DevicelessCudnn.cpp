// The real cuDNN, made to plan for a described GPU instead of a present one. Its validation,
// heuristics and workspace sizes are its own; it compiles plans too, where a test asks for that.
// Only running them is left out.

#include "test/device/mock/MockCudnn.h"

#include <cudnn.h>
#include <dlfcn.h>

#include <map>
#include <string>
#include <utility>

using namespace lfc::test::mock;

MockCudnn lfc::test::mock::cudnn;

namespace {

/// A plan that is not compiled is never finalised. Its engine configuration answers for it.
std::map<cudnnBackendDescriptor_t, cudnnBackendDescriptor_t> plans;
/// The plan that is being described.
cudnnBackendDescriptor_t unfinished = nullptr;

template <typename Function>
Function *real(const char *name) {
  static void *library = dlopen("libcudnn_graph.so.9", RTLD_NOW);
  return reinterpret_cast<Function *>(dlsym(library, name));
}

cudnnBackendDescriptor_t describeGpu() {
  int sharedKib = gpu.major == 9 || gpu.major == 10  ? 227
                  : gpu.major == 8 && gpu.minor == 0 ? 163
                                                     : 99;
  std::string json = R"({"deviceVer":)" + std::to_string(100 * gpu.major + 10 * gpu.minor) +
                     R"(,"maxSharedMemoryPerBlockOptin":)" + std::to_string(1024 * sharedKib) +
                     R"(,"multiProcessorCount":132,"warpSize":32,"maxSharedMemoryPerBlock":49152,
      "reservedSharedMemoryPerBlock":1024,"maxRegistersPerSM":65536,"maxCtasPerSM":32,
      "maxThreadsPerBlock":1024,"maxBlockSize":[1024,1024,64],"maxThreadsPerSM":2048,
      "regsPerBlock":65536,"totalGlobalMem":85000000000,"smClockRateKHz":1980000,
      "memClockRateKHz":2619000,"l2CacheSize":52428800,"maxGridSize":[2147483647,65535,65535],
      "supportCoopLaunch":1,"pciDeviceId":0,"isTccDriver":0,"cudaDeviceId":0,"driverVer":13000,
      "maxClusterSize":16,"deviceName":"Described GPU"})";
  cudnnBackendDescriptor_t properties = nullptr;
  cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &properties);
  cudnnBackendSetAttribute(properties, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                           json.size() + 1, json.c_str());
  cudnnBackendFinalize(properties);
  return properties;
}

cudnnStatus_t attachGpu(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name) {
  cudnnBackendDescriptor_t properties = describeGpu();
  return cudnnBackendSetAttribute(descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                  static_cast<void *>(&properties));
}

void noteKernel(cudnnBackendDescriptor_t plan) {
  constexpr auto name = CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION;
  int64_t size = 0;
  cudnnBackendGetAttribute(plan, name, CUDNN_TYPE_CHAR, 0, &size, nullptr);
  std::string json(size, ' '), key = R"("kernelName":")";
  cudnnBackendGetAttribute(plan, name, CUDNN_TYPE_CHAR, size, &size, json.data());
  if (size_t start = json.find(key); start != std::string::npos) {
    start += key.size();
    cudnn.compiled.push_back(json.substr(start, json.find('"', start) - start));
  }
}

} // namespace

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
  addCudnnKernels();
  *handle = reinterpret_cast<cudnnHandle_t>(&gpu);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t) { return CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t) { return CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnGetStream(cudnnHandle_t, cudaStream_t *) { return CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t,
                                  cudnnBackendDescriptor_t) {
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
  if (type == CUDNN_TYPE_HANDLE)
    return CUDNN_STATUS_SUCCESS;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG && !cudnn.compiles)
    plans[descriptor] = *static_cast<void *const *>(values);
  cudnnStatus_t status = real<decltype(cudnnBackendSetAttribute)>("cudnnBackendSetAttribute")(
      descriptor, name, type, count, values);
  if (status == CUDNN_STATUS_SUCCESS && name == CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)
    return attachGpu(descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
  if (status == CUDNN_STATUS_SUCCESS && name == CUDNN_ATTR_ENGINE_OPERATION_GRAPH)
    return attachGpu(descriptor, CUDNN_ATTR_ENGINE_DEVICEPROP);
  if (status == CUDNN_STATUS_SUCCESS && name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) {
    unfinished = descriptor;
    return attachGpu(descriptor, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
  }
  return status;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  bool isPlan = descriptor == unfinished && std::exchange(unfinished, nullptr);
  if (plans.contains(descriptor))
    return CUDNN_STATUS_SUCCESS;
  cudnnStatus_t status = real<decltype(cudnnBackendFinalize)>("cudnnBackendFinalize")(descriptor);
  if (isPlan && status == CUDNN_STATUS_SUCCESS)
    noteKernel(descriptor);
  return status;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  plans.erase(descriptor);
  return real<decltype(cudnnBackendDestroyDescriptor)>("cudnnBackendDestroyDescriptor")(descriptor);
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *count, void *values) {
  if (name == CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION && plans.contains(descriptor)) {
    *count = 0;
    return CUDNN_STATUS_SUCCESS;
  }
  if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE && plans.contains(descriptor)) {
    descriptor = plans.at(descriptor);
    name = CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE;
  }
  return real<decltype(cudnnBackendGetAttribute)>("cudnnBackendGetAttribute")(
      descriptor, name, type, room, count, values);
}
