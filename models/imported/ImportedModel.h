#pragma once

#include "models/Config.h"
#include "models/ModelBuilder.h"

namespace lfc::models {

/// What a family does, for a model that the PyTorch front end has described.
ModelOutput buildImported(ModelBuilder &b, Config &config, const nlohmann::json &description);

} // namespace lfc::models
