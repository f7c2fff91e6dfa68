#pragma once

#include "models/blocks/LayerStack.h"

namespace lfc::models {

/// What makes a language model of a stack of layers: an embedding before them, and a head after.
struct Decoder {
  int64_t vocabulary = 0;
  std::optional<int64_t> paddingToken;
  std::string embedding = "embed_tokens"; ///< after the stack's `base`
  double embeddingScale = 1;
  /// Changes the embedded tokens: adds learned positions, say, or puts images among them.
  std::function<Tensor(Tensor)> afterEmbedding;
  Head head;
  struct {
    llvm::StringRef vocabulary = "vocab_size", paddingToken = "pad_token_id";
    llvm::StringRef tied = "tie_word_embeddings";
  } keys;

  /// The vectors are as wide as the residual stream, or else as `width`.
  Embedding lookUp(const LayerStack &stack, Tensor ids, std::optional<Axis> width = {}) const;
  /// Stops before the final norm, for whatever runs further layers.
  ModelOutput runLayers(const LayerStack &stack) const;
};

/// Puts a language model where LLaVA's kind of checkpoint has it, beside a tower whose tensors pass
/// through unchanged. `outer` is the whole model's config.
void nestBesideTower(Config &outer, LayerStack &stack, Decoder &decoder);

ModelOutput buildDecoder(const LayerStack &stack, const Decoder &decoder);

} // namespace lfc::models
