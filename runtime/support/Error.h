#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace lfc {

/// Bad usage or input, found before any training. Programs exit with status 2.
/// The message names the file or key, what was found, what is needed, and the way out.
class InputError : public std::runtime_error {
public:
  template <typename... Args>
  explicit InputError(fmt::format_string<Args...> format, Args &&...args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

/// A failure while running. Programs exit with status 1.
class RunError : public std::runtime_error {
public:
  template <typename... Args>
  explicit RunError(fmt::format_string<Args...> format, Args &&...args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

} // namespace lfc
