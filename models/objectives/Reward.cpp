#include "models/blocks/Layers.h"
#include "models/objectives/Objectives.h"
#include "models/objectives/Pairs.h"

namespace lfc::models {

void addRewardLoss(ModelBuilder &b, const ModelOutput &model, Config &config) {
  Tensor values = linear(b, "score", model.hidden, "hidden", {"scalar", 1},
                         {.stddev = model.head.stddev, .exact = true})
                      .reshape(model.hidden.shape().drop_back());
  Pairs pairs(b);
  Tensor margin = pairs.difference(pairs.batch.sumBySequence(keepWhere(pairs.isTarget, values)));
  pairs.finish(logisticLoss(margin), margin);

  // A language model that becomes a reward model loses one head and gains another.
  if (config.listsEnding("architectures", "ForSequenceClassification"))
    return;
  b.facts.newTensors.emplace_back("score.weight");
  for (const char *part : {".weight", ".bias"})
    b.facts.ignoredSuffixes.push_back(model.head.name + part);
}

} // namespace lfc::models
