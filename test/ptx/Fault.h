#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace lfc::ptx {

/// PTX that the interpreter does not know, or whose behaviour the ISA leaves undefined.
class Fault : public std::runtime_error {
public:
  template <typename... Args>
  explicit Fault(fmt::format_string<Args...> format, Args &&...args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

} // namespace lfc::ptx
