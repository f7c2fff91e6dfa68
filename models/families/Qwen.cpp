#include "models/blocks/DeltaNet.h"
#include "models/families/Common.h"
#include "models/families/QwenTower.h"

namespace lfc::models {
namespace {

/// Unless `slides` is set, the layers from `max_window_layers` on have the window.
Attention qwenAttention(const LayerStack &stack, AttentionSettings settings) {
  Config &config = stack.config;
  // Published configs give a window even where it is turned off.
  if (config.flag("use_sliding_window", false))
    settings.window = readWindow(config);
  else if (config.has("sliding_window"))
    config.hide("sliding_window", "use_sliding_window: false");
  int64_t first = config.integer("max_window_layers", 28, 0, INT32_MAX);
  if (!settings.slides)
    settings.slides = [first](int64_t layer) { return layer >= first; };
  settings.rope.maxPositions = 32768;
  return {stack, settings};
}

Attention qwen3Attention(const LayerStack &stack, AttentionSettings settings) {
  settings.keys.bias = "attention_bias";
  settings.queryNorm = ".q_norm";
  settings.keyNorm = ".k_norm";
  return qwenAttention(stack, settings);
}

ModelOutput buildDenseQwen(LayerStack &stack, Attention attention) {
  Mlp mlp(stack, {.width = 22016});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, {.vocabulary = 151936});
}

/// Gives each layer its feed-forward block. The last two are the family's defaults.
void assignQwenExperts(LayerStack &stack, Experts &experts, int64_t width, bool renormalizes) {
  Config &config = stack.config;
  experts.width = config.width("moe_intermediate_size", width);
  experts.router.renormalizes = config.flag("norm_topk_prob", renormalizes);
  experts.router.balanceLoss = config.fraction("router_aux_loss_coef", 0.001);
  const std::vector<int64_t> dense = config.integers("mlp_only_layers");
  const int64_t step = config.size("decoder_sparse_step", 1);
  for (int64_t layer : llvm::seq(stack.depth)) {
    const bool isSparse = (layer + 1) % step == 0 && !llvm::is_contained(dense, layer);
    stack.layers[layer].feedForward = isSparse ? static_cast<Block *>(&experts) : &experts.dense;
  }
}

void addGatedSharedExpert(Experts &experts, int64_t width) {
  experts.sharedWidth = experts.stack.config.width("shared_expert_intermediate_size", width);
  experts.sharedModule = ".shared_expert";
  experts.gatesShared = true;
}

ModelOutput buildSparseQwen(LayerStack &stack, Attention attention, Experts &experts,
                            int64_t width) {
  stack.assign({.mixer = &attention});
  assignQwenExperts(stack, experts, width, false);
  return buildDecoder(stack, {.vocabulary = 151936});
}

DeltaNetSettings readQwenDeltaNet(Config &config) {
  DeltaNetSettings settings{.heads = config.integer("linear_num_value_heads", 32, 1, 4096),
                            .keyHeads = config.size("linear_num_key_heads", 16),
                            .keySize = config.integer("linear_key_head_dim", 128, 1, 1024),
                            .valueSize = config.integer("linear_value_head_dim", 128, 1, 1024),
                            .kernelSize = config.integer("linear_conv_kernel_dim", 4, 1, 16)};
  config.requireDivisor("linear_num_key_heads", settings.keyHeads, "linear_num_value_heads",
                        settings.heads);
  return settings;
}

/// From Qwen3-Next on, most layers mix by the delta rule, and the others by gated attention. The
/// stack has its feed-forward blocks already.
ModelOutput buildHybridQwen(LayerStack &stack, int64_t kvHeads, bool interleaved,
                            const Decoder &decoder) {
  Config &config = stack.config;
  config.refuseUnless("attn_output_gate", true);
  config.refuseUnless("use_sliding_window", false);
  stack.b.facts.sparePrefixes.emplace_back("mtp.");
  stack.norm.kind = Norm::Kind::ZeroCenteredRms;
  Attention attention(stack, {.heads = 16,
                              .kvHeads = kvHeads,
                              .headSize = 256,
                              .rope = {.maxPositions = 32768,
                                       .rotaryFactor = 0.25,
                                       .sections = {11, 11, 10},
                                       .interleavesSections = true},
                              .queryNorm = ".q_norm",
                              .keyNorm = ".k_norm",
                              .gatesOutput = true,
                              .keys = {.layerTypes = "", .bias = "attention_bias"}});
  GatedDeltaNet linear(stack, readQwenDeltaNet(config), interleaved);
  const auto types =
      config.choices("layer_types", stack.depth, {"full_attention", "linear_attention"});
  const int64_t period = config.size("full_attention_interval", 4);
  if (!types.empty())
    config.hide("full_attention_interval", "layer_types");
  for (int64_t layer : llvm::seq(stack.depth)) {
    const bool attends =
        types.empty() ? (layer + 1) % period == 0 : types[layer] == "full_attention";
    stack.layers[layer].mixer = attends ? static_cast<Block *>(&attention) : &linear;
  }
  return buildDecoder(stack, decoder);
}

/// `outer` is the config around the stack's, if there is one.
ModelOutput buildQwen35Around(LayerStack &stack, int64_t kvHeads, Config *outer) {
  Decoder decoder{.vocabulary = 248320};
  if (!outer) // A text model that was taken out of a whole one is saved under its old names.
    stack.b.facts.renamed = {".=.language_model."};
  else if (Tensor encoded = addQwenTower(*outer, stack, decoder, {248053, 248056}))
    return {.hidden = encoded};
  return buildHybridQwen(stack, kvHeads, /*interleaved=*/false, decoder);
}

/// The stack has its feed-forward blocks already.
ModelOutput buildQwen3VlAround(LayerStack &stack, AttentionSettings settings, Config &outer) {
  Decoder decoder{.vocabulary = 151936};
  if (Tensor encoded = addQwenTower(outer, stack, decoder, {151652, 151655, /*feedsLayers=*/true}))
    return {.hidden = encoded};
  stack.config.refuseUnless("use_sliding_window", false);
  settings.rope = {.theta = 5e5, .sections = {24, 20, 20}, .interleavesSections = true};
  Attention attention = qwen3Attention(stack, settings);
  for (Layer &layer : stack.layers)
    layer.mixer = &attention;
  return buildDecoder(stack, decoder);
}

ModelOutput buildDenseQwen35(ModelBuilder &b, Config &config, Config *outer) {
  LayerStack stack(b, config);
  Mlp mlp(stack, {.width = 12288});
  stack.assign({.feedForward = &mlp});
  return buildQwen35Around(stack, 4, outer);
}

ModelOutput buildSparseQwen35(ModelBuilder &b, Config &config, Config *outer) {
  // transformers reads none of these three.
  config.refuseUnless("norm_topk_prob", true);
  config.refuseUnless("mlp_only_layers", nlohmann::json::array());
  config.refuseUnless("decoder_sparse_step", 1);
  LayerStack stack(b, config, {.hidden = 2048, .depth = 40});
  Experts experts(Mlp(stack, {.keys = {.width = ""}}), "num_experts", 256, "num_experts_per_tok",
                  8);
  addGatedSharedExpert(experts, 512);
  assignQwenExperts(stack, experts, 512, true);
  return buildQwen35Around(stack, 2, outer);
}

} // namespace

ModelOutput buildQwen2(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config);
  return buildDenseQwen(stack, qwenAttention(stack, {.kvHeads = 32, .qkvBias = true}));
}

ModelOutput buildQwen3(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config);
  return buildDenseQwen(stack, qwen3Attention(stack, {.kvHeads = 32, .headSize = 128}));
}

ModelOutput buildQwen2Moe(ModelBuilder &b, Config &config) {
  // Without the list, transformers would let every other layer slide.
  if (!config.has("layer_types"))
    config.refuseUnless("use_sliding_window", false);
  LayerStack stack(b, config, {.hidden = 2048, .depth = 24});
  Experts experts(Mlp(stack, {.width = 5632}), "num_experts", 60, "num_experts_per_tok", 4);
  addGatedSharedExpert(experts, 5632);
  AttentionSettings settings{.heads = 16, .kvHeads = 16, .qkvBias = config.flag("qkv_bias", true)};
  return buildSparseQwen(stack, qwenAttention(stack, settings), experts, 1408);
}

ModelOutput buildQwen3Moe(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config, {.hidden = 2048, .depth = 24});
  Experts experts(Mlp(stack, {.width = 6144}), config.either("num_experts", "num_local_experts"),
                  128, "num_experts_per_tok", 8);
  AttentionSettings settings{.kvHeads = 4, .slides = [](int64_t) { return true; }};
  return buildSparseQwen(stack, qwen3Attention(stack, settings), experts, 768);
}

ModelOutput buildQwen3Vl(ModelBuilder &b, Config &config) {
  Config text = config.object("text_config");
  LayerStack stack(b, text);
  Mlp mlp(stack, {.width = 22016});
  stack.assign({.feedForward = &mlp});
  return buildQwen3VlAround(stack, {.kvHeads = 32, .headSize = 128}, config);
}

ModelOutput buildQwen3VlMoe(ModelBuilder &b, Config &config) {
  Config text = config.object("text_config");
  text.refuseUnless("norm_topk_prob", true); // transformers does not read it
  LayerStack stack(b, text, {.hidden = 2048, .depth = 24});
  Experts experts(Mlp(stack, {.width = 5632}), text.either("num_experts", "num_local_experts"), 60,
                  "num_experts_per_tok", 4);
  experts.stackInCheckpoints("output_major");
  assignQwenExperts(stack, experts, 1408, true);
  return buildQwen3VlAround(stack, {.heads = 16, .kvHeads = 16}, config);
}

ModelOutput buildQwen3Next(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config, {.hidden = 2048, .depth = 48});
  Experts experts(Mlp(stack, {.width = 5632}), "num_experts", 512, "num_experts_per_tok", 10);
  addGatedSharedExpert(experts, 512);
  assignQwenExperts(stack, experts, 512, true);
  return buildHybridQwen(stack, 2, /*interleaved=*/true, {.vocabulary = 151936});
}

ModelOutput buildQwen35Text(ModelBuilder &b, Config &config) {
  return buildDenseQwen35(b, config, nullptr);
}

ModelOutput buildQwen35(ModelBuilder &b, Config &config) {
  Config text = config.object("text_config");
  return buildDenseQwen35(b, text, &config);
}

ModelOutput buildQwen35MoeText(ModelBuilder &b, Config &config) {
  return buildSparseQwen35(b, config, nullptr);
}

ModelOutput buildQwen35Moe(ModelBuilder &b, Config &config) {
  Config text = config.object("text_config");
  return buildSparseQwen35(b, text, &config);
}

} // namespace lfc::models
