#pragma once

#include <CLI/CLI.hpp>

namespace lfc::driver {

/// `lfc import`: from a Megatron checkpoint to a Hugging Face folder, or from a launch script to a
/// recipe. `afterDashes` are further arguments of a launch script.
void addImportCommand(CLI::App &app, const std::vector<std::string> &afterDashes);

} // namespace lfc::driver
