#include "models/blocks/ShortConvolution.h"
#include "models/families/Common.h"

namespace lfc::models {
namespace {

int64_t adjustedWidth(Config &config, int64_t width) {
  if (!config.flag("block_auto_adjust_ff_dim", true))
    return width;
  width = 2 * width / 3;
  if (config.isNull("block_ffn_dim_multiplier"))
    return std::max<int64_t>(width, 1);
  double scaled = config.positive("block_ffn_dim_multiplier", 1) * static_cast<double>(width);
  if (scaled < 1 || scaled > Config::widest)
    throw ConfigError("block_ffn_dim_multiplier makes the MLP {0} wide, but that must be 1 to {1}",
                      asWritten(scaled), Config::widest);
  return llvm::alignTo(static_cast<int64_t>(scaled), config.width("block_multiple_of", 256));
}

} // namespace

ModelOutput buildLfm2(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config,
                   {.hidden = 2560,
                    .norm = {.epsilon = 1e-5},
                    .keys = {.epsilon = "norm_eps"},
                    .finalNorm = "embedding_norm",
                    .mixer = {".operator_norm"},
                    .feedForward = {".ffn_norm"}});
  Attention attention(stack, {.kvHeads = 8,
                              .rope = {.maxPositions = 128000, .theta = 1e6},
                              .output = ".out_proj",
                              .queryNorm = ".q_layernorm",
                              .keyNorm = ".k_layernorm",
                              .keys = {.dropout = "", .layerTypes = ""}});
  ShortConvolution convolution(stack, config.integer("conv_L_cache", 3, 1, 16),
                               config.flag("conv_bias", false));
  Mlp mlp(stack, {.width = 12288,
                  .module = ".feed_forward",
                  .gate = ".w1",
                  .up = ".w3",
                  .down = ".w2",
                  .keys = {.width = config.either("block_ff_dim", "intermediate_size"),
                           .activation = ""}});
  mlp.settings.width = adjustedWidth(config, mlp.settings.width);

  const auto types = config.choices("layer_types", stack.depth, {"conv", "full_attention"});
  const auto attending = config.integers("full_attn_idxs");
  if (!types.empty())
    config.hide("full_attn_idxs", "layer_types");
  stack.assign({&attention, &mlp});
  stack.assign({&convolution, &mlp}, [&](int64_t layer) {
    return types.empty() ? config.has("full_attn_idxs") && !llvm::is_contained(attending, layer)
                         : types[layer] == "conv";
  });
  return buildDecoder(stack,
                      {.vocabulary = 65536,
                       .paddingToken = 0,
                       .head = {.tied = true},
                       .keys = {.tied = config.either("tie_embedding", "tie_word_embeddings")}});
}

} // namespace lfc::models
