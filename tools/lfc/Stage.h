// `lfc train --stage`: a movable folder with all that lfc-run needs.

#pragma once

#include "runtime/recipe/Recipe.h"

namespace lfc::driver {

/// `settings` names a local model and token files. The folder appears whole or not at all.
void stage(const std::filesystem::path &folder, const std::filesystem::path &artifact,
           recipe::Settings settings);

} // namespace lfc::driver
