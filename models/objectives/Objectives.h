// How a task ends: in a loss, or in what a generator samples from.

#pragma once

#include "models/Config.h"
#include "models/ModelBuilder.h"

namespace lfc::models {

/// In pretraining and SFT: the `trace` of the user's loss, or cross-entropy where that is null.
void addNextTokenLoss(ModelBuilder &b, const ModelOutput &model, const nlohmann::json &trace);
/// DPO, or one of its variants.
void addDpoLoss(ModelBuilder &b, const ModelOutput &model);
/// Bradley-Terry, on a scalar head's value at one token of each sequence.
void addRewardLoss(ModelBuilder &b, const ModelOutput &model, Config &config);
void addGenerationOutputs(ModelBuilder &b, const ModelOutput &model);

} // namespace lfc::models
