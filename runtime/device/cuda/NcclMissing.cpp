#include "runtime/device/cuda/Nccl.h"

#include "runtime/support/Error.h"

namespace lfc::runtime::cuda {

const Nccl &Nccl::get() {
  throw InputError("ranks on GPUs talk through NCCL, but this program was built without nccl.h; "
                   "install NCCL 2 and run `cmake --preset default` and scripts/setup.sh again, or "
                   "compile for one rank");
}

} // namespace lfc::runtime::cuda
