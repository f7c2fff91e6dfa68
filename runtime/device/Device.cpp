#include "runtime/device/Device.h"

#include "runtime/device/host/HostDevice.h"
#include "runtime/support/Error.h"

#ifdef LFC_WITH_CUDA
#include "runtime/device/cuda/CudaDevice.h"
#endif

namespace lfc::runtime {

std::unique_ptr<Device> openDevice(const schema::Artifact &artifact, Job &) {
  if (artifact.target()->device() == schema::DeviceKind::Host)
    return host::openHostDevice(artifact);
#ifdef LFC_WITH_CUDA
  return cuda::openCudaDevice(artifact);
#else
  throw InputError("the artifact is for {}, but this program was built without CUDA; rebuild it "
                   "with CUDA_HOME set to a toolkit, or compile with target=cpu",
                   artifact.target()->name()->string_view());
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
