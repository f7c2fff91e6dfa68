// In the place of each library that this build lacks.

#include "runtime/device/cuda/CudaLibraries.h"

namespace lfc::runtime::gpu {

#ifndef LFC_HAS_CUBLASLT
std::unique_ptr<KernelLibrary> openCublasLt(const Gpu &, Tuner &) {
  throw InputError("the artifact's matmuls need cuBLASLt, but this program was built without the "
                   "CUDA toolkit; set CUDA_HOME and run scripts/setup.sh again");
}
#endif

#ifndef LFC_HAS_CUDNN
std::unique_ptr<KernelLibrary> openCudnn(const Gpu &, Tuner &, bool) {
  throw InputError("the artifact's attention needs cuDNN, but this program was built without its "
                   "headers or without nvcc; install cuDNN 9 and the CUDA toolkit and run "
                   "scripts/setup.sh again, or compile with precision=f32");
}
#endif

#ifndef LFC_HAS_CUTLASS
std::unique_ptr<KernelLibrary> openCutlass(const Gpu &, bool) {
  throw InputError("the artifact's experts need CUTLASS, but this program was built without it; "
                   "install nvcc and run scripts/setup.sh again, or compile with precision=f32");
}
#endif

} // namespace lfc::runtime::gpu
