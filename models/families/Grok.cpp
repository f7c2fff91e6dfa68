#include "models/families/Common.h"

namespace lfc::models {

ModelOutput buildGrok(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config,
                   {.norm = {.epsilon = 1e-5, .parameter = ".scale"},
                    .mixer = {".pre_attn_norm", ".post_attn_norm"},
                    .feedForward = {".pre_moe_norm", ".post_moe_norm"}});
  Attention attention(stack, {.kvHeads = 32,
                              .rope = {.dialect = RopeSettings::Dialect::Fixed},
                              .scale = config.positive("attn_output_multiplier", 1),
                              .softcap = config.positive("max_attn_value", 1),
                              .module = ".attn",
                              .keys = {.headSize = ""}});
  Mlp mlp(stack, {.width = 32768, .activation = "gelu_pytorch_tanh", .keys = {.activation = ""}});
  Experts experts(mlp, "num_experts", 8, "num_experts_per_tok", 2);
  experts.router.balanceLoss = config.fraction("router_aux_loss_coef", 0.001);
  experts.module = ".moe_block";
  experts.matrices = {"linear", "linear_v", "linear_1"};
  stack.assign({&attention, &experts});
  return buildDecoder(
      stack, {.vocabulary = 32000,
              .embeddingScale = config.positive("embedding_multiplier_scale", 1),
              .head = {.tied = true, .scale = config.positive("output_multiplier_scale", 1)}});
}

} // namespace lfc::models
