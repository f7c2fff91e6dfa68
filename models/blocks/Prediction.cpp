#include "models/blocks/Prediction.h"

using namespace lfc::graph;

namespace lfc::models {

bool Prediction::isTrained(const ModelBuilder &b) const {
  std::string coefficient = asWritten(b.getBalancing().mtpLoss);
  if (b.getBalancing().mtpLoss == 0)
    return false;
  if (b.getObjective().task != Task::Pretrain || b.getObjective().packed)
    throw ConfigError("moe.mtp_loss is {0}, but only task=pretrain without data.pack trains that "
                      "layer; leave the key out, and its tensors pass through unchanged",
                      coefficient);
  if (layers != 1)
    throw ConfigError("moe.mtp_loss is {0}, which trains one layer for multi-token prediction, but "
                      "{1} gives this model {2}; leave the key out, or set model_overrides.{1}=1",
                      coefficient, layersKey, layers);
  if (b.getBatch().length < 2)
    throw ConfigError("moe.mtp_loss is {0}, but with seq_length=1 a row has no token after the "
                      "next; raise that, or leave the key out",
                      coefficient);
  return true;
}

// Training leaves the copies behind. They are not compared with their originals, since a run that
// did not train this layer has changed those alone.
void Prediction::addUnusedTensors(ModelFacts &facts, bool trained) const {
  facts.sparePrefixes = trained ? copies : prefixes;
  if (trained)
    llvm::append_range(facts.ignoredSuffixes, copies);
}

Tensor nextTokens(ModelBuilder &b) {
  Tensor targets = b.tokenInput("targets");
  return select(less(targets, targets.filled(0)), targets.filled(0), targets);
}

Tensor joinNextTokens(ModelBuilder &b, const Prediction &prediction, Tensor embedded, Tensor hidden,
                      double epsilon, const LinearSettings &settings) {
  Tensor first = rmsNorm(b, prediction.embeddingNorm, boundary(b, embedded), "hidden", epsilon);
  Tensor second = rmsNorm(b, prediction.hiddenNorm, hidden, "hidden", epsilon);
  return boundary(b, linear(b, prediction.projection, concat({first, second}, 2), "joined",
                            {"hidden", hidden.shape().back()}, settings));
}

} // namespace lfc::models
