#include "models/families/Common.h"

namespace lfc::models {

ModelOutput buildPhi3(ModelBuilder &b, Config &config) {
  config.refuseUnless("layer_types", nullptr);
  config.refuseUnless("embd_pdrop", 0); // transformers takes the key, and never drops
  LayerStack stack(b, config, {.hidden = 3072, .norm = {.epsilon = 1e-5}});
  stack.residual.dropout = config.fraction("resid_pdrop", 0);
  Attention attention(
      stack,
      {.rope = {.maxPositions = 4096, .rotaryFactor = 1, .dialect = RopeSettings::Dialect::Phi3},
       .window = readWindow(config, std::nullopt),
       .form = Qkv::Fused,
       .qkv = ".qkv_proj"});
  Mlp mlp(stack, {.width = 8192, .form = MlpSettings::Form::Fused, .up = ".gate_up_proj"});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, {.vocabulary = 32064, .paddingToken = 32000});
}

ModelOutput buildPhimoe(ModelBuilder &b, Config &config) {
  config.refuseUnless("layer_types", nullptr);
  config.refuseUnless("num_experts_per_tok", 2);
  LayerStack stack(b, config, {.norm = {Norm::Kind::Layer, 1e-5}});
  Attention attention(
      stack,
      {.kvHeads = 8,
       .rope = {.maxPositions = 131072, .theta = 1e6, .dialect = RopeSettings::Dialect::Phimoe},
       .window = readWindow(config, std::nullopt),
       .keys = {.bias = "attention_bias"}});
  Mlp mlp(stack, {.width = 6400, .module = ".block_sparse_moe"});
  Experts experts(mlp, "num_local_experts", 16, "num_experts_per_tok", 2);
  experts.router.sparseMixerEpsilon = config.fraction("router_jitter_noise", 0.01);
  experts.router.balanceLoss = config.fraction("router_aux_loss_coef", 0.001);
  experts.jitter = config.fraction("input_jitter_noise", 0);
  experts.matrices = {"w1", "w3", "w2"};
  b.facts.renamed = {".mlp.gate.=.mlp.router.", ".block_sparse_moe.=.mlp."};
  b.facts.beyondPeft = {experts.module};
  stack.assign({&attention, &experts});
  return buildDecoder(stack,
                      {.vocabulary = 32064, .head = {.bias = config.flag("lm_head_bias", false)}});
}

} // namespace lfc::models
