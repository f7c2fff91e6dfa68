#include "models/families/Common.h"

namespace lfc::models {
namespace {

ModelOutput buildAnyGemma(LayerStack &stack, AttentionSettings settings, Mlp mlp, double softcap) {
  stack.norm.kind = Norm::Kind::ZeroCenteredRms;
  settings.headSize = 256;
  settings.keys.bias = "attention_bias";
  settings.rope.maxPositions = 8192;
  Attention attention(stack, settings);
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, {.vocabulary = 256000,
                              .paddingToken = 0,
                              .embeddingScale = std::sqrt(stack.hidden),
                              .head = {.tied = true, .softcap = softcap}});
}

} // namespace

ModelOutput buildGemma(ModelBuilder &b, Config &config) {
  readActivation(config, "hidden_activation", "gelu"); // `correctConfig` copied it to hidden_act
  LayerStack stack(b, config, {.hidden = 3072, .depth = 28});
  Mlp mlp(stack, {.width = 24576, .activation = "gelu_pytorch_tanh"});
  return buildAnyGemma(stack, {.heads = 16, .kvHeads = 16}, mlp, 0);
}

ModelOutput buildGemma2(ModelBuilder &b, Config &config) {
  config.hide("hidden_act", "hidden_activation");
  config.hide("sliding_window_size", "sliding_window");
  LayerStack stack(b, config,
                   {.hidden = 2304,
                    .depth = 26,
                    .mixer = {".input_layernorm", ".post_attention_layernorm"},
                    .feedForward = {".pre_feedforward_layernorm", ".post_feedforward_layernorm"}});
  Mlp mlp(stack, {.width = 9216,
                  .activation = "gelu_pytorch_tanh",
                  .keys = {.activation = "hidden_activation"}});
  return buildAnyGemma(stack,
                       {.heads = 8,
                        .kvHeads = 4,
                        .scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256)),
                        .softcap = config.positiveOrNone("attn_logit_softcapping", 50),
                        .window = readWindow(config),
                        .slides = [](int64_t layer) { return layer % 2 == 0; }},
                       mlp, config.positiveOrNone("final_logit_softcapping", 30));
}

} // namespace lfc::models
