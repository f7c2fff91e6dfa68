// Each family reads its config, builds one forward pass, and throws ConfigError if it cannot.

#pragma once

#include "models/Config.h"
#include "models/ModelBuilder.h"

namespace lfc::models {

ModelFacts buildDeepseekV2(ModelBuilder &b, Config &config);
ModelFacts buildDeepseekV3(ModelBuilder &b, Config &config);
ModelFacts buildErnie(ModelBuilder &b, Config &config);
ModelFacts buildErnieMoe(ModelBuilder &b, Config &config);
ModelFacts buildGpt2(ModelBuilder &b, Config &config);
ModelFacts buildLlama(ModelBuilder &b, Config &config);
ModelFacts buildMistral(ModelBuilder &b, Config &config);
ModelFacts buildMixtral(ModelBuilder &b, Config &config);
ModelFacts buildQwen2Moe(ModelBuilder &b, Config &config);
ModelFacts buildQwen2(ModelBuilder &b, Config &config);
ModelFacts buildQwen3(ModelBuilder &b, Config &config);
ModelFacts buildQwen3Moe(ModelBuilder &b, Config &config);

} // namespace lfc::models
