#include "runtime/device/gpu/base/Driver.h"

#include <array>
#include <bit>

namespace lfc::runtime::gpu {

std::string Driver::describe(Status result) const {
  const char *text = errorName ? errorName(result) : nullptr;
  if (errorText)
    errorText(result, &text);
  return fmt::format("{} (error {})", text ? text : "unknown", result);
}

void Driver::check(Status result, std::string_view action) const {
  if (result != 0)
    throw RunError("the GPU's driver could not {}: {}", action, describe(result));
}

Status Driver::launchWith(std::span<void *> pointers, Function kernel, unsigned blocks,
                          unsigned threads, unsigned sharedBytes, Stream stream) const {
  if (marks) {
    size_t bytes = pointers.size_bytes();
    std::array<void *, 5> extras = {
        std::bit_cast<void *>(marks->pointer), static_cast<void *>(pointers.data()),
        std::bit_cast<void *>(marks->size), &bytes, std::bit_cast<void *>(marks->end)};
    return launch(kernel, blocks, 1, 1, threads, 1, 1, sharedBytes, stream, nullptr, extras.data());
  }
  std::vector<void *> parameters;
  for (void *&pointer : pointers)
    parameters.push_back(static_cast<void *>(&pointer));
  return launch(kernel, blocks, 1, 1, threads, 1, 1, sharedBytes, stream, parameters.data(),
                nullptr);
}

} // namespace lfc::runtime::gpu
