#include "models/blocks/Decoder.h"
#include "models/families/Families.h"

namespace lfc::models {
namespace {

Decoder readGlm(Config &config) {
  return {.vocabulary = 151552,
          .layers = 40,
          .intermediate = 13696,
          .maxPositions = 131072,
          .kvHeads = 2,
          .headSize = 128,
          .paddingToken = 151329,
          .norm = {.epsilon = 1.5625e-7},
          .rotary = {.interleaved = true, .share = 0.5},
          .attention = {.qkvBias = config.flag("attention_bias", true)},
          .mlp = {.form = Mlp::Form::Joined, .up = ".gate_up_proj"}};
}

/// ChatGLM2-6B-32K divides positions by `rope_ratio`. ChatGLM3, whose config is otherwise the same,
/// multiplies the base by it, 50 or 500, and so does GLM-4, which has a vocabulary of its own.
RotarySettings readChatGlmRotary(Config &config) {
  constexpr llvm::StringLiteral key = "rope_ratio_scales";
  const double ratio = config.positive("rope_ratio", 1);
  if (ratio == 1 || ratio == 50 || ratio == 500 || config.size("padded_vocab_size", 1) == 151552)
    config.refuseUnless(key, "base");
  else if (!config.has(key))
    throw ConfigError("rope_ratio is {0}, which ChatGLM2 and ChatGLM3 read differently; set "
                      "model_overrides.{1} to positions for ChatGLM2-6B-32K, or to base for "
                      "ChatGLM3 and GLM-4",
                      asWritten(ratio), llvm::StringRef(key));
  const bool ofBase = config.choice(key, "base", {"base", "positions"}) == "base";
  return {.theta = ofBase ? 1e4 * ratio : 1e4,
          .interleaved = true,
          .share = 0.5,
          .dialect = RotarySettings::Dialect::Fixed,
          .slowdown = ofBase ? 1 : ratio};
}

} // namespace

ModelFacts buildGlm(ModelBuilder &b, Config &config) {
  return buildDecoder(b, config, readGlm(config));
}

ModelFacts buildGlm4(ModelBuilder &b, Config &config) {
  Decoder family = readGlm(config);
  family.names = {.afterAttention = ".post_self_attn_layernorm", .afterMlp = ".post_mlp_layernorm"};
  return buildDecoder(b, config, family);
}

ModelFacts buildChatGlm(ModelBuilder &b, Config &config) {
  // The first ChatGLM is another model under the same type.
  config.refuseUnless("position_encoding_2d", nullptr);
  config.refuseUnless("pre_seq_len", nullptr);
  config.refuseUnless("quantization_bit", 0);
  config.refuseUnless("post_layer_norm", true);
  config.refuseUnless("tie_word_embeddings", false);
  bool bias = config.flag("add_bias_linear", false),
       groups = config.flag("multi_query_attention", false);
  if (!groups)
    config.hide("multi_query_group_num", "multi_query_attention: false");
  ModelFacts facts = buildDecoder(
      b, config,
      {.vocabulary = 65024,
       .layers = 28,
       .intermediate = 13696,
       .maxPositions = 2048,
       .kvHeads = groups ? std::optional(1) : std::nullopt,
       .headSize = 128,
       .norm = {config.flag("rmsnorm", true) ? Norm::Kind::Rms : Norm::Kind::Layer, 1e-5},
       .rotary = readChatGlmRotary(config),
       .attention = {.qkvBias = config.flag("add_qkv_bias", false) || bias,
                     .outputBias = bias,
                     .form = groups ? SelfAttention::Form::Joined : SelfAttention::Form::Grouped,
                     .joined = ".query_key_value",
                     .output = ".dense"},
       .mlp = {.form = Mlp::Form::Joined,
               .up = ".dense_h_to_4h",
               .down = ".dense_4h_to_h",
               .settings = {.bias = bias}},
       .head = {.name = "transformer.output_layer"},
       .keys = {.vocabulary = "padded_vocab_size",
                .layers = "num_layers",
                .kvHeads = groups ? "multi_query_group_num" : "",
                .headSize = "kv_channels",
                .intermediate = "ffn_hidden_size",
                .maxPositions = "seq_length",
                .epsilon = "layernorm_epsilon",
                .activation = "",
                .paddingToken = ""},
       .names = {.base = "transformer.",
                 .embedding = "embedding.word_embeddings",
                 .layers = "encoder.layers.",
                 .finalNorm = "encoder.final_layernorm",
                 .attention = ".self_attention"},
       .blockDropout = config.share("hidden_dropout", 0),
       .addsToNormed = config.flag("apply_residual_connection_post_layernorm", false)});
  facts.sparePrefixes = {"transformer.rotary_pos_emb."}; // a buffer, which its loader expects
  return facts;
}

} // namespace lfc::models
