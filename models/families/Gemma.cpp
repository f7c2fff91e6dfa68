#include "models/blocks/Decoder.h"
#include "models/families/Families.h"

namespace lfc::models {
namespace {

Decoder readGemma(Config &config, Decoder family) {
  family.vocabulary = 256000;
  family.maxPositions = 8192;
  family.headSize = 256;
  family.paddingToken = 0;
  family.activation = "gelu_pytorch_tanh";
  family.norm.kind = Norm::Kind::RmsAroundOne;
  family.attention.qkvBias = family.attention.outputBias = config.flag("attention_bias", false);
  family.head.tied = true;
  family.embeddingScale = std::sqrt(family.readHidden(config));
  return family;
}

} // namespace

ModelFacts buildGemma(ModelBuilder &b, Config &config) {
  readActivation(config, "hidden_activation", "gelu"); // `correctConfig` copied it to hidden_act
  return buildDecoder(
      b, config,
      readGemma(config,
                {.hidden = 3072, .layers = 28, .heads = 16, .intermediate = 24576, .kvHeads = 16}));
}

ModelFacts buildGemma2(ModelBuilder &b, Config &config) {
  config.hide("hidden_act", "hidden_activation");
  config.hide("sliding_window_size", "sliding_window");
  Decoder family{
      .hidden = 2304,
      .layers = 26,
      .heads = 8,
      .intermediate = 9216,
      .kvHeads = 4,
      .attention = {.scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256)),
                    .softcap = config.positiveOrNone("attn_logit_softcapping", 50)},
      .head = {.softcap = config.positiveOrNone("final_logit_softcapping", 30)},
      .keys = {.activation = "hidden_activation"},
      .names = {.afterAttention = ".post_attention_layernorm",
                .beforeMlp = ".pre_feedforward_layernorm",
                .afterMlp = ".post_feedforward_layernorm"},
      .window = readWindow(config),
      .slides = [](int64_t layer) { return layer % 2 == 0; }};
  return buildDecoder(b, config, readGemma(config, family));
}

} // namespace lfc::models
