// `lfc generate` and `lfc eval`: compile the model, and hand over to the Python package, which
// turns text into the requests that `lfc-run --serve` answers.

#pragma once

#include <CLI/CLI.hpp>

namespace lfc::driver {

void addGenerateCommand(CLI::App &app);
void addEvalCommand(CLI::App &app);

} // namespace lfc::driver
