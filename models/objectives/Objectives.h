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
/// GRPO's, or one of its variants, on completions with advantages.
void addPolicyLoss(ModelBuilder &b, const ModelOutput &model);
/// A divergence from a teacher that `teaching` has built into the same task.
void addDistillationLoss(ModelBuilder &b, const ModelOutput &model, ModelBuilder &teaching,
                         const ModelOutput &teacher);
/// Each sequence's next token; or from a reward model, its reward.
void addGenerationOutputs(ModelBuilder &b, const ModelOutput &model, Config &config);

bool isRewardModel(Config &config);
/// The scalar head's value at each token.
Tensor rewardsOf(ModelBuilder &b, const ModelOutput &model, Tensor hidden);

} // namespace lfc::models
