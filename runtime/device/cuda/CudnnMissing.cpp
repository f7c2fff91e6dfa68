#include "runtime/device/cuda/CudaLibraries.h"

namespace lfc::runtime::gpu {

std::unique_ptr<KernelLibrary> openCudnn(const Gpu &, Tuner &, bool) {
  throw InputError("the artifact's attention needs cuDNN, but this program was built without its "
                   "headers or without nvcc; install cuDNN 9 and the CUDA toolkit and run "
                   "scripts/setup.sh again, or compile with precision=f32");
}

} // namespace lfc::runtime::gpu
