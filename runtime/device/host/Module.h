#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace lfc::runtime::host {

using KernelFunction = void (*)(void *const *arguments, int64_t begin, int64_t end);

/// A shared object, loaded from memory. Failures are InputErrors.
class Module {
public:
  explicit Module(std::span<const uint8_t> code);
  ~Module();
  Module(const Module &) = delete;
  Module &operator=(const Module &) = delete;

  KernelFunction kernel(const char *name) const;

private:
  /// Stays open: the loader knows a library by its path, which holds this number.
  int file;
  std::string path; ///< that the loader knows it by
  void *library = nullptr;
};

} // namespace lfc::runtime::host
