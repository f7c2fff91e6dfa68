#pragma once

#include "models/blocks/Decoder.h"

namespace lfc::models {

/// Multi-token prediction (MTP): one more layer, which takes a token's last hidden state and the
/// next token's embedding. From its output the model's own head predicts the token after that.
struct MultiTokenPrediction {
  /// How many such layers the config gives the model, under this key.
  int64_t depth = 0;
  llvm::StringRef depthKey = "num_nextn_predict_layers";
  Layer layer;
  /// Whether it takes the hidden state after the model's final norm, rather than before.
  bool followsFinalNorm = false;
  bool projectionBias = false;

  // Names in a checkpoint.
  std::string embeddingNorm, hiddenNorm, projection, block, finalNorm;
  /// What the names of all its tensors begin with.
  std::vector<std::string> prefixes;
  /// Copies of the embedding and the head, which published files hold beside them.
  std::vector<std::string> copies;
};

/// `buildDecoder`, with the further layer if the recipe trains it.
ModelOutput buildWithMtp(LayerStack &stack, const Decoder &decoder,
                         const MultiTokenPrediction &mtp);

/// Puts the layer's hidden state and targets behind the model's own, along a new first dimension.
/// The head then takes both in one sweep, and has one gradient.
void stackMtpInputs(ModelBuilder &b, Tensor mtpHidden, Tensor &hidden, Tensor &targets);
void addMtpLoss(ModelBuilder &b, Tensor losses);

} // namespace lfc::models
