#include "models/families/Common.h"

namespace lfc::models {
namespace {

/// Each layer's chunk, or 0. By default the layers with RoPE have one.
std::vector<int64_t> readChunks(const LayerStack &stack, const std::vector<bool> &rotates) {
  Config &config = stack.config;
  const std::vector<std::string> types =
      config.choices("layer_types", stack.depth, {"chunked_attention", "full_attention"});
  const int64_t chunk = config.isNull("attention_chunk_size")
                            ? 0
                            : config.integer("attention_chunk_size", 8192, 1, INT32_MAX);
  std::vector<int64_t> chunks(stack.depth);
  for (int64_t layer : llvm::seq(stack.depth))
    if (types.empty() ? rotates[layer] : types[layer] == "chunked_attention")
      chunks[layer] = chunk;
  return chunks;
}

Experts llama4Experts(const Mlp &dense) {
  Config &config = dense.stack.config;
  config.refuseUnless("num_experts_per_tok", 1);
  config.refuseUnless("router_jitter_noise", 0);
  Experts experts(dense, "num_local_experts", 16, "num_experts_per_tok", 1);
  experts.width = experts.sharedWidth = config.width("intermediate_size", 8192);
  experts.sharedModule = ".shared_expert";
  experts.stackInCheckpoints("input_major");
  experts.weighsInput = true;
  experts.router.module = ".router";
  experts.router.score = Router::Score::Sigmoid;
  experts.router.balanceLoss = config.fraction("router_aux_loss_coef", 0.001);
  return experts;
}

/// `prefix` comes before the names of all of its tensors.
ModelOutput buildAnyLlama4(ModelBuilder &b, Config &config, const std::string &prefix) {
  LayerStack stack(
      b, config,
      {.hidden = 5120, .depth = 48, .norm = {.epsilon = 1e-5}, .base = prefix + "model."});
  const std::vector<bool> rotates = readRopeLayers(stack);
  AttentionSettings settings{.heads = 40,
                             .kvHeads = 8,
                             .headSize = 128,
                             .positions = Positions::None,
                             .rope = {.maxPositions = 131072, .theta = 5e5, .interleaved = true},
                             .normsAfterRope = true,
                             .keys = {.layerTypes = "", .bias = "attention_bias"}};
  Attention plain(stack, settings);
  if (config.flag("attn_temperature_tuning", true))
    plain.queryScale = {b, config.fraction("attn_scale", 0.1), config.size("floor_scale", 8192), 1};
  settings.positions = Positions::Rope;
  if (config.flag("use_qk_norm", true))
    settings.queryNorm = settings.keyNorm = ".qk_norm";
  Attention rotary(stack, settings);
  rotary.normsHaveWeights = false;
  rotary.chunks = plain.chunks = readChunks(stack, rotates);

  Mlp mlp(stack,
          {.width = 16384, .module = ".feed_forward", .keys = {.width = "intermediate_size_mlp"}});
  Experts experts = llama4Experts(mlp);
  const std::vector<int64_t> listed = config.integers("moe_layers");
  const int64_t step = config.size("interleave_moe_layer_step", 1);
  if (config.has("moe_layers"))
    config.hide("interleave_moe_layer_step", "moe_layers");
  for (int64_t layer : llvm::seq(stack.depth)) {
    bool routes =
        config.has("moe_layers") ? llvm::is_contained(listed, layer) : (layer + 1) % step == 0;
    stack.layers[layer] = {rotates[layer] ? &rotary : &plain,
                           routes ? static_cast<Block *>(&experts) : &mlp};
  }
  return buildDecoder(stack, {.vocabulary = 202048, .head = {.name = prefix + "lm_head"}});
}

} // namespace

ModelOutput buildLlama4Text(ModelBuilder &b, Config &config) {
  return buildAnyLlama4(b, config, "");
}

ModelOutput buildLlama4(ModelBuilder &b, Config &config) {
  Config text = config.object("text_config");
  b.facts.sparePrefixes = {"vision_model.", "multi_modal_projector."};
  return buildAnyLlama4(b, text, "language_model.");
}

} // namespace lfc::models
