#include "models/blocks/Decoder.h"

namespace lfc::models {

Embedding Decoder::lookUp(const LayerStack &stack, Tensor ids, std::optional<Axis> width) const {
  Config &config = stack.config;
  const int64_t size = config.size(keys.vocabulary, vocabulary);
  std::optional<int64_t> padding = config.isNull(keys.paddingToken) ? std::nullopt : paddingToken;
  if (config.has(keys.paddingToken)) // like PyTorch, this counts a negative id from the end
    padding = (config.integer(keys.paddingToken, 0, -size, size - 1) + size) % size;
  return embed(stack.b, stack.base + embedding, ids, {"vocabulary", size},
               width.value_or(Axis{"hidden", stack.hidden}), {0, stack.stddev, padding});
}

ModelOutput Decoder::runLayers(const LayerStack &stack) const {
  ModelBuilder &b = stack.b;
  auto [table, x] = lookUp(stack, b.tokenInput("tokens"));
  x = x * embeddingScale;
  ModelOutput output{stack.run(afterEmbedding ? afterEmbedding(x) : x), table, head};
  output.head.tied = stack.config.flag(keys.tied, head.tied);
  output.head.stddev = stack.stddev;
  b.facts.vocabulary = table.shape()[0];
  b.facts.basePrefix = stack.base;
  return output;
}

void nestBesideTower(Config &outer, LayerStack &stack, Decoder &decoder) {
  stack.base = "language_model.model.";
  decoder.head.name = "language_model.lm_head";
  decoder.head.tied = outer.flag("tie_word_embeddings", true);
  decoder.keys.tied = "";
  ModelFacts &facts = stack.b.facts;
  facts.renamed = {
      "language_model.model.=model.language_model.", "vision_tower.=model.vision_tower.",
      "multi_modal_projector.=model.multi_modal_projector.", "language_model.lm_head.=lm_head."};
  facts.sparePrefixes = {"vision_tower.", "multi_modal_projector."};
}

ModelOutput buildDecoder(const LayerStack &stack, const Decoder &decoder) {
  ModelOutput output = decoder.runLayers(stack);
  stack.b.layer.reset();
  output.hidden = stack.normalize(output.hidden);
  return output;
}

} // namespace lfc::models
