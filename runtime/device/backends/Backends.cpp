#include "runtime/device/backends/Backends.h"

#include "runtime/device/gpu/GpuDevice.h"
#include "runtime/device/host/HostDevice.h"
#include "runtime/device/host/Sharing.h"

namespace lfc::runtime {

std::unique_ptr<Device> openDevice(const schema::Artifact &artifact, Job &job) {
  return isForHost(artifact) ? host::openHostDevice(artifact, job)
                             : gpu::openGpuDevice(artifact, job);
}

void checkRoomForAllRanks(const schema::Artifact &artifact) {
  isForHost(artifact) ? host::checkRoomForAllRanks(artifact) : gpu::checkRoomForAllRanks(artifact);
}

} // namespace lfc::runtime
