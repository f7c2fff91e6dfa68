#pragma once

#include "runtime/support/Subprocess.h"

#include <cstdint>
#include <span>
#include <string>

namespace lfc::runtime::host {

using KernelFunction = void (*)(void *const *arguments, int64_t begin, int64_t end);

/// A shared object, loaded from memory. Code that does not load is an InputError.
class Module {
public:
  explicit Module(std::span<const uint8_t> code);
  ~Module();

  KernelFunction kernel(const char *name) const;

private:
  /// Stays open: the loader knows a library by its path, which holds this number.
  MemoryFile file;
  void *library;
};

} // namespace lfc::runtime::host
