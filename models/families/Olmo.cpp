#include "models/families/Common.h"

namespace lfc::models {
namespace {

/// Each norm follows its block.
ModelOutput buildAnyOlmo(ModelBuilder &b, Config &config, AttentionSettings settings) {
  LayerStack stack(b, config,
                   {.norm = {.epsilon = 1e-5},
                    .mixer = {"", ".post_attention_layernorm"},
                    .feedForward = {"", ".post_feedforward_layernorm"}});
  settings.queryNorm = ".q_norm";
  settings.keyNorm = ".k_norm";
  settings.normsAcrossHeads = true;
  settings.keys.bias = "attention_bias";
  Attention attention(stack, settings);
  Mlp mlp(stack, {});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, {.vocabulary = 50304, .paddingToken = 1});
}

} // namespace

ModelOutput buildOlmo2(ModelBuilder &b, Config &config) { return buildAnyOlmo(b, config, {}); }

ModelOutput buildOlmo3(ModelBuilder &b, Config &config) {
  return buildAnyOlmo(b, config,
                      {.rope = {.theta = 5e5, .layerType = "full_attention"},
                       .window = readWindow(config),
                       .slides = [](int64_t layer) { return layer % 4 != 3; },
                       .slidingRope = {{.theta = 5e5, .layerType = "sliding_attention"}}});
}

} // namespace lfc::models
