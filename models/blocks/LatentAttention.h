#pragma once

#include "models/blocks/Attention.h"
#include "models/blocks/Layers.h"

namespace lfc::models {

/// DeepSeek's attention. Keys and values come from a narrow latent vector, and perhaps queries from
/// another. A part of each query and key is rotated, and all heads share that part of the key.
struct LatentAttention {
  explicit LatentAttention(Config &config);

  std::optional<int64_t> queryRank;
  int64_t rank, plainSize, rotatedSize, valueSize;
};

/// Only the projections to and from the residual stream take `settings`' bias.
Tensor latentAttention(ModelBuilder &b, const std::string &name, Tensor x,
                       const LatentAttention &sizes, int64_t heads, const Rotary &rotate,
                       const LinearSettings &settings, double dropout);

} // namespace lfc::models
