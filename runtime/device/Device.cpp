#include "runtime/device/Device.h"

#include "runtime/device/Hosting.h"
#include "runtime/device/host/HostDevice.h"
#include "runtime/device/host/Sharing.h"
#include "runtime/ranks/Mesh.h"
#include "runtime/support/Error.h"

#ifdef LFC_WITH_CUDA
#include "runtime/device/cuda/CudaDevice.h"
#include "runtime/device/cuda/NcclJob.h"
#endif

namespace lfc::runtime {
namespace {

bool isForHost(const schema::Artifact &artifact) {
  return artifact.target()->device() == schema::DeviceKind::Host;
}

#ifndef LFC_WITH_CUDA
[[noreturn]] void refuseCuda() {
  throw Shared<InputError>("the artifact is for CUDA, but this program was built without it; "
                           "rebuild it with CUDA_HOME set to a toolkit, or compile with "
                           "target=cpu");
}
#endif

} // namespace

std::unique_ptr<Device> openDevice(const schema::Artifact &artifact, Job &job) {
  if (isForHost(artifact))
    return host::openHostDevice(artifact, job);
#ifdef LFC_WITH_CUDA
  return cuda::openCudaDevice(artifact, job);
#else
  refuseCuda();
#endif
}

void checkRoomForAllRanks(const schema::Artifact &artifact) {
  if (isForHost(artifact))
    return host::checkRoomForAllRanks(artifact);
#ifdef LFC_WITH_CUDA
  cuda::checkCardsForAllRanks(rankCount(artifact));
#else
  refuseCuda();
#endif
}

std::unique_ptr<Job> openGpuJob([[maybe_unused]] int rank, [[maybe_unused]] int size,
                                [[maybe_unused]] const ShareText &share) {
#ifdef LFC_WITH_CUDA
  return cuda::openNcclJob(rank, size, share);
#else
  refuseCuda();
#endif
}

std::optional<DetectedGpu> detectGpu() {
#ifdef LFC_WITH_CUDA
  return cuda::detectCudaGpu();
#else
  return std::nullopt;
#endif
}

} // namespace lfc::runtime
