#include "models/families/Common.h"

namespace lfc::models {
namespace {

Decoder gemmaDecoder(const LayerStack &stack, int64_t vocabulary, double softcap) {
  return {.vocabulary = vocabulary,
          .paddingToken = 0,
          .embeddingScale = std::sqrt(stack.hidden),
          .head = {.tied = true, .softcap = softcap}};
}

ModelOutput buildAnyGemma(LayerStack &stack, AttentionSettings settings, Mlp mlp,
                          const Decoder &decoder) {
  stack.norm.kind = Norm::Kind::ZeroCenteredRms;
  settings.headSize = 256;
  settings.keys.bias = "attention_bias";
  Attention attention(stack, settings);
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, decoder);
}

/// From Gemma 2 on.
LayerStack laterGemmaStack(ModelBuilder &b, Config &config) {
  config.hide("hidden_act", "hidden_activation");
  config.hide("sliding_window_size", "sliding_window");
  return {b,
          config,
          {.hidden = 2304,
           .depth = 26,
           .mixer = {".input_layernorm", ".post_attention_layernorm"},
           .feedForward = {".pre_feedforward_layernorm", ".post_feedforward_layernorm"}}};
}

Mlp laterGemmaMlp(const LayerStack &stack) {
  return {stack,
          {.width = 9216,
           .activation = "gelu_pytorch_tanh",
           .keys = {.activation = "hidden_activation"}}};
}

/// `outer` is the config around this one, if there is one.
ModelOutput buildAnyGemma3(ModelBuilder &b, Config &config, Config *outer) {
  config.refuseUnless("use_bidirectional_attention", false);
  config.refuseUnless("attn_logit_softcapping", nullptr);
  if (outer) // whose class in transformers has no cap
    config.refuseUnless("final_logit_softcapping", nullptr);
  LayerStack stack = laterGemmaStack(b, config);
  const llvm::StringRef cap = "final_logit_softcapping";
  Decoder decoder = gemmaDecoder(stack, 262208, config.has(cap) ? config.positive(cap) : 0);
  if (outer)
    nestBesideTower(*outer, stack, decoder);
  const int64_t period = config.size("sliding_window_pattern", 6);
  if (config.has("layer_types"))
    config.hide("sliding_window_pattern", "layer_types");
  return buildAnyGemma(
      stack,
      {.heads = 8,
       .kvHeads = 4,
       .rope = {.maxPositions = 131072, .theta = 1e6, .layerType = "full_attention"},
       .scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256)),
       .window = readWindow(config),
       .slides = [period](int64_t layer) { return (layer + 1) % period != 0; },
       .slidingRope = {{.maxPositions = 131072,
                        .layerType = "sliding_attention",
                        .thetaKey = "rope_local_base_freq"}},
       .queryNorm = ".q_norm",
       .keyNorm = ".k_norm"},
      laterGemmaMlp(stack), decoder);
}

} // namespace

ModelOutput buildGemma(ModelBuilder &b, Config &config) {
  readActivation(config, "hidden_activation", "gelu"); // `correctConfig` copied it to hidden_act
  LayerStack stack(b, config, {.hidden = 3072, .depth = 28});
  Mlp mlp(stack, {.width = 24576, .activation = "gelu_pytorch_tanh"});
  return buildAnyGemma(stack, {.heads = 16, .kvHeads = 16, .rope = {.maxPositions = 8192}}, mlp,
                       gemmaDecoder(stack, 256000, 0));
}

ModelOutput buildGemma2(ModelBuilder &b, Config &config) {
  LayerStack stack = laterGemmaStack(b, config);
  return buildAnyGemma(
      stack,
      {.heads = 8,
       .kvHeads = 4,
       .rope = {.maxPositions = 8192},
       .scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256)),
       .softcap = config.positiveOrNone("attn_logit_softcapping", 50),
       .window = readWindow(config),
       .slides = [](int64_t layer) { return layer % 2 == 0; }},
      laterGemmaMlp(stack),
      gemmaDecoder(stack, 256000, config.positiveOrNone("final_logit_softcapping", 30)));
}

ModelOutput buildGemma3Text(ModelBuilder &b, Config &config) {
  return buildAnyGemma3(b, config, nullptr);
}

ModelOutput buildGemma3(ModelBuilder &b, Config &config) {
  Config text = config.object("text_config");
  return buildAnyGemma3(b, text, &config);
}

} // namespace lfc::models
