#include "runtime/device/cuda/Driver.h"

#include "runtime/support/Error.h"

namespace lfc::runtime::cuda {

const Driver &Driver::get() {
  static const Driver driver;
  return driver;
}

std::string Driver::describe(CUresult result) const {
  const char *text = nullptr;
  cuGetErrorString(result, &text);
  return fmt::format("{} (error {})", text ? text : "unknown", static_cast<int>(result));
}

void Driver::check(CUresult result, std::string_view action) const {
  if (result != CUDA_SUCCESS)
    throw RunError("CUDA could not {}: {}", action, describe(result));
}

} // namespace lfc::runtime::cuda
