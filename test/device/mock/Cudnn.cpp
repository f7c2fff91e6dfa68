// libcudnn's backend interface, beneath NVIDIA's real frontend.

#include "test/device/mock/CudnnGraph.h"
#include "test/device/mock/MockCudnn.h"

#include <algorithm>
#include <deque>

using namespace lfc::test::mock;

struct cudnnContext { // NOLINT(readability-identifier-naming)
  cudaStream_t stream = nullptr;
};

namespace {

/// Descriptors point to one another, so none is ever freed.
std::deque<Descriptor> descriptors;

Descriptor &descriptorOf(void *handle) { return *static_cast<Descriptor *>(handle); }

size_t bytesOf(cudnnBackendAttributeType_t type) {
  if (type == CUDNN_TYPE_BOOLEAN || type == CUDNN_TYPE_CHAR)
    return 1;
  bool isWide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE ||
                type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_VOID_PTR ||
                type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return isWide ? 8 : 4;
}

template <typename Value>
void put(Descriptor &descriptor, cudnnBackendAttributeName_t name, Value value) {
  cudnnBackendSetAttribute(&descriptor, name,
                           sizeof(Value) == 8 ? CUDNN_TYPE_INT64 : CUDNN_TYPE_INT32, 1,
                           static_cast<const void *>(&value));
}

/// Fills a configuration with one of the engines.
void configure(Descriptor &configuration, const Descriptor &graph, int64_t index) {
  Descriptor &engine = descriptors.emplace_back(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  put(engine, CUDNN_ATTR_ENGINE_OPERATION_GRAPH, &graph);
  put(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, index);
  if (index == 0)
    put(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
  put(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, &engine);
  put(configuration, CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, gpu.engineWorkspaces[index]);
  put(configuration, CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED, 0);
}

/// As much of a plan's JSON as names its kernel.
void nameKernel(Descriptor &plan) {
  const Descriptor &engine =
      plan.child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).child(CUDNN_ATTR_ENGINECFG_ENGINE);
  auto ops = engine.child(CUDNN_ATTR_ENGINE_OPERATION_GRAPH)
                 .list<Descriptor *>(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  // Only a backward graph transposes.
  bool isBackward =
      std::ranges::count(ops, CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, &Descriptor::type) > 0;
  auto index = engine.get<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX);
  std::string json =
      R"({"kernelName":"cudnn_generated_fort_native_sdpa_)" +
      std::string(isBackward && cudnn.olderBackwardEngines.contains(index) ? "sm80_flash"
                                                                           : "sm90_flash") +
      R"("})";
  plan.attributes[CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION].assign(json.begin(), json.end());
}

} // namespace

MockCudnn lfc::test::mock::cudnn;

size_t cudnnGetVersion() { return gpu.cudnnVersion > 0 ? gpu.cudnnVersion : CUDNN_VERSION; }
const char *cudnnGetErrorString(cudnnStatus_t) { return "mock failure"; }
void cudnnGetLastErrorString(char *message, size_t) { *message = 0; }

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
  addCudnnKernels();
  *handle = create<cudnnContext>();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  destroy(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) {
  *stream = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *descriptor) {
  *descriptor = &descriptors.emplace_back(type);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t) {
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
  const auto *bytes = static_cast<const char *>(values);
  descriptorOf(handle).attributes[name].assign(bytes, bytes + count * bytesOf(type));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  Descriptor &descriptor = descriptorOf(handle);
  gpu.plans += descriptor.type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR;
  if (descriptor.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    nameKernel(descriptor);
    put(descriptor, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
        descriptor.child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
            .get<int64_t>(CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE));
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *count, void *values) {
  Descriptor &descriptor = descriptorOf(handle);
  std::vector<char> &bytes = descriptor.attributes[name];
  int64_t available = name == CUDNN_ATTR_ENGINEHEUR_RESULTS ? gpu.engineWorkspaces.size()
                                                            : bytes.size() / bytesOf(type);
  if (count)
    *count = available;
  for (int64_t index = 0; values && index < std::min(room, available); ++index) {
    if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      std::memcpy(values, bytes.data(), (index + 1) * bytesOf(type));
      continue;
    }
    // The caller's own descriptors are filled in.
    Descriptor &target = descriptorOf(static_cast<void **>(values)[index]);
    if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS)
      configure(target, descriptor.child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH), index);
    else
      target = *descriptor.list<Descriptor *>(name)[index];
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variants) {
  const Descriptor &engine = descriptorOf(plan)
                                 .child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
                                 .child(CUDNN_ATTR_ENGINECFG_ENGINE);
  gpu.lastEngine = engine.get<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX);
  auto uids = descriptorOf(variants).list<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  auto pointers = descriptorOf(variants).list<void *>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  // What lies on the host is a scalar passed by value, and is read now.
  std::map<int64_t, void *> addresses;
  std::map<int64_t, uint32_t> scalars;
  for (size_t index = 0; index < uids.size(); ++index)
    if (isOnDevice(pointers[index], 1))
      addresses[uids[index]] = pointers[index];
    else
      std::memcpy(&scalars[uids[index]], pointers[index], sizeof(uint32_t));
  queue(handle->stream, [seconds = gpu.engineSeconds[gpu.lastEngine]] { gpu.clock += seconds; });
  auto *workspace = descriptorOf(variants).get<void *>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  int64_t workspaceBytes = gpu.engineWorkspaces[gpu.lastEngine];
  launch(handle->stream, [=, &graph = engine.child(CUDNN_ATTR_ENGINE_OPERATION_GRAPH)]() mutable {
    std::fill_n(static_cast<char *>(workspace), workspaceBytes, -1);
    for (auto &[uid, scalar] : scalars)
      addresses[uid] = &scalar;
    interpret(graph, addresses);
  });
  return CUDNN_STATUS_SUCCESS;
}
