// `lfc plan`, and `parallel: auto`. Both need settings that leave the layout open, and throw
// InputError if nothing fits.

#pragma once

#include "tools/lfc/Compilation.h"

namespace lfc::driver {

/// The best `count` layouts, as a table or as JSON. `hadLayout` says that the recipe's own
/// `parallel` must be undone first.
std::string describePlans(const recipe::Settings &settings, const std::filesystem::path &model,
                          bool hadLayout, size_t count, bool json);

/// Lays the best layout over the settings, and says which it is. The cache keeps the choice.
void chooseLayout(recipe::Settings &settings, const std::filesystem::path &model, RunsOn runsOn);

} // namespace lfc::driver
