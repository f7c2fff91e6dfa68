#include "models/blocks/Decoder.h"
#include "models/families/Families.h"

namespace lfc::models {

ModelFacts buildPhi3(ModelBuilder &b, Config &config) {
  config.refuseUnless("layer_types", nullptr);
  config.refuseUnless("embd_pdrop", 0); // transformers takes the key, and never drops
  return buildDecoder(b, config,
                      {.vocabulary = 32064,
                       .hidden = 3072,
                       .intermediate = 8192,
                       .maxPositions = 4096,
                       .paddingToken = 32000,
                       .norm = {.epsilon = 1e-5},
                       .rotary = {.share = 1, .dialect = RotarySettings::Dialect::Phi3},
                       .attention = {.form = SelfAttention::Form::Joined, .joined = ".qkv_proj"},
                       .mlp = {.form = Mlp::Form::Joined, .up = ".gate_up_proj"},
                       .window = readWindow(config, std::nullopt),
                       .blockDropout = config.share("resid_pdrop", 0)});
}

ModelFacts buildPhimoe(ModelBuilder &b, Config &config) {
  config.refuseUnless("layer_types", nullptr);
  config.refuseUnless("num_experts_per_tok", 2);
  Experts experts(config, "num_local_experts", 16, "num_experts_per_tok", 2);
  experts.width = config.width("intermediate_size", 6400);
  experts.router.mixerReach = config.share("router_jitter_noise", 0.01);
  experts.router.balanceLoss = config.share("router_aux_loss_coef", 0.001);
  experts.jitter = config.share("input_jitter_noise", 0);
  experts.module = ".block_sparse_moe";
  experts.matrices = {"w1", "w3", "w2"};
  bool bias = config.flag("attention_bias", false);
  ModelFacts facts =
      buildDecoder(b, config,
                   {.vocabulary = 32064,
                    .intermediate = 6400,
                    .maxPositions = 131072,
                    .kvHeads = 8,
                    .norm = {Norm::Kind::Layer, 1e-5},
                    .rotary = {.theta = 1e6, .dialect = RotarySettings::Dialect::Phimoe},
                    .attention = {.qkvBias = bias, .outputBias = bias},
                    .head = {.bias = config.flag("lm_head_bias", false)},
                    .window = readWindow(config, std::nullopt),
                    .experts = experts});
  facts.renamed = {".mlp.gate.=.mlp.router.", ".block_sparse_moe.=.mlp."};
  facts.beyondPeft = {experts.module};
  return facts;
}

} // namespace lfc::models
