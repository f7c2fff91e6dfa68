// The other programs that lfc starts.

#pragma once

#include "runtime/support/Json.h"
#include "tools/lib/Program.h"

#include <nlohmann/json.hpp>

namespace lfc::driver {

/// Runs a command of lfc's Python package on `input`, and returns what it prints. The package
/// prints a failure's message too, which is thrown as an InputError or a RunError.
std::string runPython(const std::vector<std::string> &arguments, std::string_view input = {});

inline std::string askPython(const char *job, const nlohmann::json &request) {
  return runPython({job}, requestText(request));
}

template <typename Value>
nlohmann::json orNull(const std::optional<Value> &value) {
  return value ? nlohmann::json(*value) : nlohmann::json();
}

/// Replaces this process with a command of the package, which then has the user's own streams.
[[noreturn]] void becomePython(const std::vector<std::string> &arguments);

/// Replaces this process with the lfc-run beside it, so that training holds none of LLVM's memory.
[[noreturn]] void becomeRuntime(std::vector<std::string> arguments);

} // namespace lfc::driver
