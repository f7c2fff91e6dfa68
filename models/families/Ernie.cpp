#include "models/blocks/Decoder.h"
#include "models/families/Families.h"

namespace lfc::models {
namespace {

Decoder readErnie(Config &config) {
  bool bias = config.flag("use_bias", false);
  return {.vocabulary = 103424,
          .maxPositions = 131072,
          .paddingToken = 0,
          .norm = {.epsilon = 1e-5},
          .rotary = {.theta = 5e5, .interleaved = true},
          .attention = {.qkvBias = bias, .outputBias = bias},
          .mlp = {.settings = {.bias = bias}},
          .head = {.tied = true}};
}

} // namespace

ModelFacts buildErnie(ModelBuilder &b, Config &config) {
  Decoder family = readErnie(config);
  std::tie(family.hidden, family.intermediate, family.layers) = std::tuple(1024, 3072, 18);
  std::tie(family.heads, family.kvHeads) = std::tuple(16, 2);
  if (!config.isNull("head_dim"))
    family.headSize = 128;
  return buildDecoder(b, config, family);
}

ModelFacts buildErnieMoe(ModelBuilder &b, Config &config) {
  Experts experts(config, config.either("num_experts", "moe_num_experts"), 64,
                  config.either("num_experts_per_tok", "moe_k"), 6);
  experts.width = config.width("moe_intermediate_size", 1536);
  experts.sharedWidth = experts.width * config.integer("moe_num_shared_experts", 2, 0,
                                                       Config::widest / experts.width);
  experts.router.renormalizes = true;
  experts.router.leastSum = config.positive("moe_norm_min", 1e-12);
  experts.router.balanceLoss = config.share("router_aux_loss_coef", 0.001);
  experts.router.biasName = ".moe_statics.e_score_correction_bias";
  experts.router.biasShape = {1, experts.router.experts};
  experts.isInLayer = [first = config.integer("moe_layer_start_index", 1, 0, INT32_MAX),
                       last = config.integer("moe_layer_end_index", -1, -1, INT32_MAX),
                       step = config.size("moe_layer_interval", 1)](int64_t layer) {
    return (layer + 1) % step == 0 && layer >= first && (last == -1 || layer <= last);
  };

  Decoder family = readErnie(config);
  family.head.bias = family.mlp.settings.bias;
  std::tie(family.hidden, family.intermediate, family.layers) = std::tuple(2560, 12288, 28);
  std::tie(family.heads, family.kvHeads) = std::tuple(20, 4);
  family.experts = experts;
  family.prediction = {.layers = config.integer("num_nextn_predict_layers", 0, 0, 1024),
                       .embeddingNorm = "model.mtp_emb_norm.0",
                       .hiddenNorm = "model.mtp_hidden_norm.0",
                       .projection = "model.mtp_linear_proj.0",
                       .block = "model.mtp_block.0",
                       .finalNorm = "model.norm",
                       .prefixes = {"model.mtp_"}};
  ModelFacts facts = buildDecoder(b, config, family);
  facts.renamed = {".moe_statics.=.gate.moe_statics."};
  return facts;
}

} // namespace lfc::models
