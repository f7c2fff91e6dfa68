#include "runtime/device/cuda/CudaLibraries.h"

namespace lfc::runtime::gpu {

std::unique_ptr<KernelLibrary> openCutlass(const Gpu &, bool) {
  throw InputError("the artifact's experts need CUTLASS, but this program was built without it; "
                   "install nvcc and run scripts/setup.sh again, or compile with precision=f32");
}

} // namespace lfc::runtime::gpu
