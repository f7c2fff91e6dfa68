#include "models/families/Common.h"

namespace lfc::models {
namespace {

ModelOutput buildAnyGlm(ModelBuilder &b, Config &config, bool hasPostNorms) {
  LayerStack stack(b, config, {.depth = 40, .norm = {.epsilon = 1.5625e-7}});
  stack.mixer.postNorm = hasPostNorms ? ".post_self_attn_layernorm" : "";
  stack.feedForward.postNorm = hasPostNorms ? ".post_mlp_layernorm" : "";
  Attention attention(stack,
                      {.kvHeads = 2,
                       .headSize = 128,
                       .qkvBias = config.flag("attention_bias", true),
                       .rope = {.maxPositions = 131072, .interleaved = true, .rotaryFactor = 0.5}});
  Mlp mlp(stack, {.width = 13696, .form = MlpSettings::Form::Fused, .up = ".gate_up_proj"});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, {.vocabulary = 151552, .paddingToken = 151329});
}

/// ChatGLM2-6B-32K divides positions by `rope_ratio`. ChatGLM3, whose config is otherwise the same,
/// multiplies the base by it, 50 or 500, and so does GLM-4, which has a vocabulary of its own.
RopeSettings readChatGlmRope(Config &config) {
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
          .rotaryFactor = 0.5,
          .dialect = RopeSettings::Dialect::Fixed,
          .positionDivisor = ofBase ? 1 : ratio};
}

} // namespace

ModelOutput buildGlm(ModelBuilder &b, Config &config) { return buildAnyGlm(b, config, false); }
ModelOutput buildGlm4(ModelBuilder &b, Config &config) { return buildAnyGlm(b, config, true); }

ModelOutput buildChatGlm(ModelBuilder &b, Config &config) {
  // The first ChatGLM is another model under the same type.
  config.refuseUnless("position_encoding_2d", nullptr);
  config.refuseUnless("pre_seq_len", nullptr);
  config.refuseUnless("quantization_bit", 0);
  config.refuseUnless("post_layer_norm", true);
  config.refuseUnless("tie_word_embeddings", false);
  config.integer("seq_length", 2048, 1, INT32_MAX); // its RoPE is the same at any length
  bool bias = config.flag("add_bias_linear", false),
       groups = config.flag("multi_query_attention", false);
  if (!groups)
    config.hide("multi_query_group_num", "multi_query_attention: false");
  b.facts.sparePrefixes = {"transformer.rotary_pos_emb."}; // a buffer, which its loader expects

  LayerStack stack(
      b, config,
      {.depth = 28,
       .norm = {config.flag("rmsnorm", true) ? Norm::Kind::Rms : Norm::Kind::Layer, 1e-5},
       .residual = {.dropout = config.fraction("hidden_dropout", 0),
                    .addsToNormed = config.flag("apply_residual_connection_post_layernorm", false)},
       .keys = {.depth = "num_layers", .epsilon = "layernorm_epsilon"},
       .base = "transformer.",
       .prefix = "encoder.layers.",
       .finalNorm = "encoder.final_layernorm"});
  Attention attention(stack, {.kvHeads = groups ? std::optional(1) : std::nullopt,
                              .headSize = 128,
                              .qkvBias = config.flag("add_qkv_bias", false) || bias,
                              .outputBias = bias,
                              .rope = readChatGlmRope(config),
                              .form = groups ? Qkv::Fused : Qkv::Interleaved,
                              .module = ".self_attention",
                              .qkv = ".query_key_value",
                              .output = ".dense",
                              .keys = {.kvHeads = groups ? "multi_query_group_num" : "",
                                       .headSize = "kv_channels"}});
  Mlp mlp(stack, {.width = 13696,
                  .bias = bias,
                  .form = MlpSettings::Form::Fused,
                  .up = ".dense_h_to_4h",
                  .down = ".dense_4h_to_h",
                  .keys = {.width = "ffn_hidden_size", .activation = ""}});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, {.vocabulary = 65024,
                              .embedding = "embedding.word_embeddings",
                              .head = {.name = "transformer.output_layer"},
                              .keys = {.vocabulary = "padded_vocab_size", .paddingToken = ""}});
}

} // namespace lfc::models
