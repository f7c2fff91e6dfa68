#include "runtime/device/cuda/Cutlass.h"

#include "runtime/support/Error.h"

namespace lfc::runtime::gpu {

std::unique_ptr<Cutlass> openCutlass(const Gpu &, bool) {
  throw InputError("the artifact's experts need CUTLASS, but this program was built without it; "
                   "install nvcc and run scripts/setup.sh again, or compile with precision=f32");
}

} // namespace lfc::runtime::gpu
