// The other programs that lfc starts.

#pragma once

#include "runtime/support/Subprocess.h"

#include <nlohmann/json_fwd.hpp>

namespace lfc::driver {

/// Runs a command of lfc's Python package on `input`, and returns what it prints. The package
/// prints a failure's message too, which is thrown as an InputError or a RunError.
std::string runPython(const std::vector<std::string> &arguments, std::string_view input = {});

/// JSON for the package. It keeps the bytes of a path that is not UTF-8.
std::string requestText(const nlohmann::json &request);

/// Replaces this process with a command of the package, which then has the user's own streams.
[[noreturn]] void becomePython(const std::vector<std::string> &arguments);

/// Replaces this process with the lfc-run beside it, so that training holds none of LLVM's memory.
[[noreturn]] void becomeRuntime(std::vector<std::string> arguments);

} // namespace lfc::driver
