#include "runtime/device/Device.h"

#include "runtime/device/gpu/GpuJob.h"
#include "runtime/device/gpu/GpuDevice.h"
#include "runtime/device/host/Arena.h"
#include "runtime/device/host/HostDevice.h"
#include "runtime/device/host/Sharing.h"

namespace lfc::runtime {
namespace {

bool isForHost(const schema::Artifact &artifact) {
  return artifact.target()->device() == schema::DeviceKind::Host;
}

} // namespace

std::shared_ptr<std::byte> Device::allocateHostMemory(uint64_t bytes) {
  auto memory = std::make_shared<host::Arena>(bytes);
  for (uint64_t page = 0; page < bytes; page += 4096)
    memory->data()[page] = std::byte();
  return {memory, memory->data()};
}

std::unique_ptr<Device> openDevice(const schema::Artifact &artifact, Job &job) {
  return isForHost(artifact) ? host::openHostDevice(artifact, job)
                             : gpu::openGpuDevice(artifact, job);
}

void checkRoomForAllRanks(const schema::Artifact &artifact) {
  isForHost(artifact) ? host::checkRoomForAllRanks(artifact) : gpu::checkRoomForAllRanks(artifact);
}

} // namespace lfc::runtime
