#include "models/blocks/Layers.h"
#include "models/objectives/Objectives.h"
#include "models/objectives/Pairs.h"

namespace lfc::models {

bool isRewardModel(Config &config) {
  return config.listsEnding("architectures", "ForSequenceClassification");
}

Tensor rewardsOf(ModelBuilder &b, const ModelOutput &model, Tensor hidden) {
  return linear(b, "score", hidden, "hidden", {"scalar", 1},
                {.stddev = model.head.stddev, .exact = true})
      .reshape(hidden.shape().drop_back());
}

void addRewardLoss(ModelBuilder &b, const ModelOutput &model, Config &config) {
  Tensor values = rewardsOf(b, model, model.hidden);
  Pairs pairs(b);
  Tensor margin = pairs.difference(pairs.batch.sumBySequence(keepWhere(pairs.isTarget, values)));
  pairs.finish(logisticLoss(margin), margin);

  // A language model that becomes a reward model loses one head and gains another.
  if (isRewardModel(config))
    return;
  b.facts.newTensors.emplace_back("score.weight");
  for (const char *part : {".weight", ".bias"})
    b.facts.ignoredSuffixes.push_back(model.head.name + part);
}

} // namespace lfc::models
