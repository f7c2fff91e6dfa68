#include "models/objectives/MultiTokenPrediction.h"

namespace lfc::models {
namespace {

/// Whether the recipe asks for it. Throws if it does, and cannot have it.
bool isTrained(const ModelBuilder &b, const MultiTokenPrediction &mtp) {
  std::string coefficient = asWritten(b.balancing.mtpLoss);
  if (b.balancing.mtpLoss == 0)
    return false;
  if (b.objective.task != Task::Pretrain || b.objective.packed)
    throw ConfigError("moe.mtp_loss is {0}, but only task=pretrain without data.pack trains that "
                      "layer; leave the key out, and its tensors pass through unchanged",
                      coefficient);
  if (mtp.depth != 1)
    throw ConfigError("moe.mtp_loss is {0}, which trains one layer for multi-token prediction, but "
                      "{1} gives this model {2}; leave the key out, or set model_overrides.{1}=1",
                      coefficient, mtp.depthKey, mtp.depth);
  if (b.batch.length < 2)
    throw ConfigError("moe.mtp_loss is {0}, but with seq_length=1 a sequence has no token after "
                      "the next; raise that, or leave the key out",
                      coefficient);
  return true;
}

/// The layer's input, from the `hidden` states and the embeddings of the tokens after them.
Tensor joinNextTokens(const LayerStack &stack, const Decoder &decoder,
                      const MultiTokenPrediction &mtp, Tensor hidden) {
  ModelBuilder &b = stack.b;
  Tensor targets = b.tokenInput("targets"); // negative in a sequence that does not count
  Tensor ids = select(less(targets, targets.filled(0)), targets.filled(0), targets);
  Tensor first = stack.norm(b, mtp.embeddingNorm, boundary(b, decoder.lookUp(stack, ids).vectors));
  Tensor second = stack.norm(b, mtp.hiddenNorm, hidden);
  return boundary(b, linear(b, mtp.projection, graph::concat({first, second}, 2), "joined",
                            {"hidden", stack.hidden}, {stack.stddev, mtp.projectionBias}));
}

} // namespace

ModelOutput buildWithMtp(LayerStack &stack, const Decoder &decoder,
                         const MultiTokenPrediction &mtp) {
  ModelBuilder &b = stack.b;
  if (!isTrained(b, mtp)) {
    llvm::append_range(b.facts.sparePrefixes, mtp.prefixes);
    return buildDecoder(stack, decoder);
  }
  // Training leaves the copies behind. They are not compared with their originals, since a run that
  // did not train this layer has changed those alone.
  llvm::append_range(b.facts.sparePrefixes, mtp.copies);
  llvm::append_range(b.facts.ignoredSuffixes, mtp.copies);

  // The layer is one more to a pipeline, so all that it reads is a part of it or comes before it,
  // and the head follows it.
  stack.layers.push_back(mtp.layer);
  ModelOutput output = decoder.runLayers(stack);
  if (mtp.followsFinalNorm)
    output.hidden = stack.normalize(output.hidden);
  Tensor x;
  if (b.isTraining())
    x = stack.runLayer(mtp.block, joinNextTokens(stack, decoder, mtp, output.hidden), stack.depth);
  b.layer.reset();
  if (!mtp.followsFinalNorm)
    output.hidden = stack.normalize(output.hidden);
  if (x)
    output.mtpHidden = stack.norm(b, mtp.finalNorm, x);
  return output;
}

void stackMtpInputs(ModelBuilder &b, Tensor mtpHidden, Tensor &hidden, Tensor &targets) {
  auto stack = [](Tensor first, Tensor second) {
    graph::Shape shape = {1};
    llvm::append_range(shape, first.shape());
    return graph::concat({first.reshape(shape), second.reshape(shape)}, 0);
  };
  hidden = stack(hidden, mtpHidden);
  targets = stack(targets, b.tokenInput("next_targets"));
}

void addMtpLoss(ModelBuilder &b, Tensor losses) {
  Tensor sum = (losses * (1.0 / (b.batch.length - 1))).sum();
  b.reportMean("mtp_loss", sum);
  b.minimizeMean(sum, b.balancing.mtpLoss);
}

} // namespace lfc::models
