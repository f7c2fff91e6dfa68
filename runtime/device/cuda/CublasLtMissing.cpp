#include "runtime/device/cuda/CudaLibraries.h"

namespace lfc::runtime::gpu {

std::unique_ptr<KernelLibrary> openCublasLt(const Gpu &, Tuner &) {
  throw InputError("the artifact's matmuls need cuBLASLt, but this program was built without the "
                   "CUDA toolkit; set CUDA_HOME and run scripts/setup.sh again");
}

} // namespace lfc::runtime::gpu
