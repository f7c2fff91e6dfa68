// How a task ends: in a loss, or in what a generator samples from.

#pragma once

#include "models/Config.h"
#include "models/ModelBuilder.h"

namespace lfc::models {

/// Next-token prediction, in pretraining and SFT.
void addCrossEntropy(ModelBuilder &b, const ModelOutput &model);
/// DPO, or one of its variants.
void addDpoLoss(ModelBuilder &b, const ModelOutput &model);
/// Bradley-Terry, on a scalar head's value at one token of each sequence.
void addRewardLoss(ModelBuilder &b, const ModelOutput &model, Config &config);
void addGenerationOutputs(ModelBuilder &b, const ModelOutput &model);

} // namespace lfc::models
