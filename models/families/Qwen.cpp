#include "models/families/Common.h"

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

ModelOutput buildSparseQwen(LayerStack &stack, Attention attention, Experts &experts,
                            int64_t width) {
  Config &config = stack.config;
  experts.width = config.width("moe_intermediate_size", width);
  experts.router.renormalizes = config.flag("norm_topk_prob", false);
  experts.router.balanceLoss = config.fraction("router_aux_loss_coef", 0.001);
  const std::vector<int64_t> dense = config.integers("mlp_only_layers");
  const int64_t step = config.size("decoder_sparse_step", 1);
  stack.assign({&attention, &experts.dense});
  stack.assign({&attention, &experts}, [&](int64_t layer) {
    return (layer + 1) % step == 0 && !llvm::is_contained(dense, layer);
  });
  return buildDecoder(stack, {.vocabulary = 151936});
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
  experts.sharedWidth = config.width("shared_expert_intermediate_size", 5632);
  experts.sharedModule = ".shared_expert";
  experts.gatesShared = true;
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

} // namespace lfc::models
