#include "models/families/Common.h"

namespace lfc::models {

ModelOutput buildGptOss(ModelBuilder &b, Config &config) {
  constexpr double limit = 7; // whatever the config says, in transformers
  config.refuseUnless("swiglu_limit", limit);
  config.refuseUnless("hidden_act", "silu");
  LayerStack stack(b, config, {.hidden = 2880, .depth = 36, .norm = {.epsilon = 1e-5}});
  Attention attention(stack, {.heads = 64,
                              .kvHeads = 8,
                              .headSize = 64,
                              .qkvBias = true,
                              .outputBias = true,
                              .rope = {.maxPositions = 131072,
                                       .theta = 150000,
                                       .fallback = {{"rope_type", "yarn"},
                                                    {"factor", 32},
                                                    {"truncate", false},
                                                    {"original_max_position_embeddings", 4096}}},
                              .window = readWindow(config, 128),
                              .slides = [](int64_t layer) { return layer % 2 == 0; },
                              .keys = {.bias = "attention_bias"}});
  attention.hasSinks = true;

  Mlp dense(
      stack,
      {.width = 2880, .activation = "quick_gelu", .limit = limit, .keys = {.activation = ""}});
  Experts experts(dense, config.either("num_experts", "num_local_experts"), 128,
                  "num_experts_per_tok", 4);
  experts.stackInCheckpoints("interleaved");
  experts.hasBiases = true;
  experts.upOffset = 1;
  experts.router.module = ".router";
  experts.router.hasLogitBias = experts.router.renormalizes = true;
  // The published coefficient, 0.9, would swamp the loss, so it counts only where transformers'
  // does.
  if (config.flag("output_router_logits", false))
    experts.router.balanceLoss = config.fraction("router_aux_loss_coef", 0.001);
  stack.assign({&attention, &experts});
  return buildDecoder(stack, {.vocabulary = 201088});
}

} // namespace lfc::models
