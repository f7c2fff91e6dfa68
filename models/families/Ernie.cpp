#include "models/families/Common.h"
#include "models/objectives/MultiTokenPrediction.h"

namespace lfc::models {
namespace {

RopeSettings ernieRope() { return {.maxPositions = 131072, .theta = 5e5, .interleaved = true}; }

} // namespace

ModelOutput buildErnie(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config, {.hidden = 1024, .depth = 18, .norm = {.epsilon = 1e-5}});
  Attention attention(stack,
                      {.heads = 16,
                       .kvHeads = 2,
                       .headSize = config.isNull("head_dim") ? std::nullopt : std::optional(128),
                       .rope = ernieRope(),
                       .keys = {.bias = "use_bias"}});
  Mlp mlp(stack, {.width = 3072, .bias = attention.settings.qkvBias});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, {.vocabulary = 103424, .paddingToken = 0, .head = {.tied = true}});
}

ModelOutput buildErnieMoe(ModelBuilder &b, Config &config) {
  bool bias = config.flag("use_bias", false);
  LayerStack stack(b, config, {.hidden = 2560, .depth = 28, .norm = {.epsilon = 1e-5}});
  Attention attention(
      stack, {.heads = 20, .kvHeads = 4, .rope = ernieRope(), .keys = {.bias = "use_bias"}});
  Mlp mlp(stack, {.width = 12288, .bias = bias});
  Experts experts(mlp, config.either("num_experts", "moe_num_experts"), 64,
                  config.either("num_experts_per_tok", "moe_k"), 6);
  experts.width = config.width("moe_intermediate_size", 1536);
  experts.sharedWidth = experts.width * config.integer("moe_num_shared_experts", 2, 0,
                                                       Config::widest / experts.width);
  experts.router.renormalizes = true;
  experts.router.minSum = config.positive("moe_norm_min", 1e-12);
  experts.router.balanceLoss = config.fraction("router_aux_loss_coef", 0.001);
  experts.router.biasName = ".moe_statics.e_score_correction_bias";
  experts.router.biasShape = {1, experts.router.experts};

  const int64_t first = config.integer("moe_layer_start_index", 1, 0, INT32_MAX);
  const int64_t last = config.integer("moe_layer_end_index", -1, -1, INT32_MAX);
  const int64_t step = config.size("moe_layer_interval", 1);
  stack.assign({&attention, &mlp});
  stack.assign({&attention, &experts}, [&](int64_t layer) {
    return (layer + 1) % step == 0 && layer >= first && (last == -1 || layer <= last);
  });
  b.facts.renamed = {".moe_statics.=.gate.moe_statics."};
  return buildWithMtp(
      stack, {.vocabulary = 103424, .paddingToken = 0, .head = {.tied = true, .bias = bias}},
      {.depth = config.integer("num_nextn_predict_layers", 0, 0, 1024),
       .layer = {&attention, &mlp},
       .projectionBias = bias,
       .embeddingNorm = "model.mtp_emb_norm.0",
       .hiddenNorm = "model.mtp_hidden_norm.0",
       .projection = "model.mtp_linear_proj.0",
       .block = "model.mtp_block.0",
       .finalNorm = "model.norm",
       .prefixes = {"model.mtp_"}});
}

} // namespace lfc::models
