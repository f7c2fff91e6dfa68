// The other programs that lfc starts.

#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace lfc::driver {

std::filesystem::path thisProgram();

/// Runs a command of lfc's Python package on `input`, and returns what it prints. The package
/// prints a failure's message too, which is thrown as an InputError or a RunError.
std::string runPython(const std::vector<std::string> &arguments, std::string_view input = {});

/// Replaces this process with the lfc-run beside it, so that training holds none of LLVM's memory.
[[noreturn]] void becomeRuntime(const std::vector<std::string> &arguments);

} // namespace lfc::driver
