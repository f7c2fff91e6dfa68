#pragma once

#include "models/blocks/Attention.h"
#include "models/blocks/Indexer.h"

namespace lfc::models {

struct LatentAttentionSettings {
  int64_t heads = 32;
  std::optional<int64_t> kvHeads; ///< which must come to as many
  int64_t queryRank = 1536;       ///< 0 for none
  int64_t kvRank = 512, nopeSize = 128, ropeSize = 64;
  std::optional<int64_t> valueSize; ///< by default hidden / heads
  RopeSettings rope;
  bool rotates = true;
  llvm::StringRef layerTypesKey = "layer_types";
  std::optional<IndexerSettings> indexer; ///< which needs RoPE
};

/// Multi-head latent attention (MLA). Keys and values come from a narrow latent vector, and perhaps
/// queries from another. Any RoPE turns a part of each query, and a part of the key that heads
/// share.
class LatentAttention : public Block {
public:
  LatentAttention(const LayerStack &stack, const LatentAttentionSettings &defaults);
  Tensor forward(const std::string &name, Tensor x, int64_t layer) override;

private:
  Config &config = stack.config;
  int64_t heads, queryRank, kvRank, nopeSize, ropeSize, valueSize; ///< `queryRank` is 0 for none
  bool bias = config.flag("attention_bias", false);
  double dropout = config.fraction("attention_dropout", 0);
  std::optional<Rotary> rotary;
  std::optional<Indexer> indexer;
};

} // namespace lfc::models
