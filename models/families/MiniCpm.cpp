#include "models/blocks/LatentAttention.h"
#include "models/families/Common.h"

namespace lfc::models {
namespace {

struct Scales {
  double embedding, depth, baseWidth;
};

/// The maximal-update parametrisation, which lets a narrow model's settings serve a wide one.
ModelOutput buildScaled(LayerStack &stack, int64_t vocabulary, const Scales &defaults) {
  Config &config = stack.config;
  if (double depth = config.positiveOrNone("scale_depth", defaults.depth); depth > 0)
    stack.residual.scale = depth / std::sqrt(stack.depth);
  double base = config.positiveOrNone("dim_model_base", defaults.baseWidth);
  return buildDecoder(stack, {.vocabulary = vocabulary,
                              .embeddingScale = config.positive("scale_emb", defaults.embedding),
                              .head = {.tied = true, .scale = base > 0 ? base / stack.hidden : 1}});
}

} // namespace

ModelOutput buildMiniCpm(ModelBuilder &b, Config &config) {
  config.refuseUnless("num_experts", 0);
  config.refuseUnless("sparse_config", nullptr);
  LayerStack stack(b, config);
  Attention attention(stack, {.keys = {.headSize = "", .bias = "attention_bias"}});
  Mlp mlp(stack, {});
  stack.assign({&attention, &mlp});
  return buildScaled(stack, 32000, {1, 1, 1});
}

ModelOutput buildMiniCpm3(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config,
                   {.hidden = 2560, .depth = 62, .stddev = 0.1, .norm = {.epsilon = 1e-5}});
  LatentAttention attention(stack, {.heads = 40,
                                    .kvHeads = 40,
                                    .queryRank = 768,
                                    .kvRank = 256,
                                    .nopeSize = 64,
                                    .ropeSize = 32,
                                    .rope = {.maxPositions = 32768}});
  Mlp mlp(stack, {.width = 6400, .bias = config.flag("mlp_bias", false)});
  stack.assign({&attention, &mlp});
  return buildScaled(stack, 73448, {12, 1.4, 256});
}

} // namespace lfc::models
