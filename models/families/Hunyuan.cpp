#include "models/families/Common.h"

namespace lfc::models {
namespace {

/// The makers' `original` code has more settings than transformers' port, and other keys.
ModelOutput buildAnyHunyuan(ModelBuilder &b, Config &config, bool original,
                            llvm::StringRef countKey, llvm::StringRef topKKey) {
  LayerStack stack(b, config, {.norm = {.epsilon = 1e-5}});
  bool hasNorms = !original || config.flag("use_qk_norm", false);
  Attention attention(stack, {.rope = {.dialect = RopeSettings::Dialect::Hunyuan},
                              .queryNorm = hasNorms ? ".query_layernorm" : "",
                              .keyNorm = hasNorms ? ".key_layernorm" : "",
                              .normsAfterRope = true,
                              .keys = {.headSize = original ? "attention_head_dim" : "head_dim",
                                       .bias = "attention_bias"}});
  if (original && config.flag("use_cla", false))
    attention.layersPerKv = config.size("cla_share_factor", 1);

  // Its experts are as wide as its MLP, and so is one that all tokens share.
  Mlp mlp(stack, {});
  Experts experts(mlp, countKey, 1, topKKey, 1);
  experts.sharedWidth = experts.width;
  experts.router.module = ".gate.wg";
  experts.router.renormalizes = !original || experts.router.topK > 1;
  experts.sharedModule = ".shared_mlp";
  if (original) {
    int64_t shared = config.forAllLayers("num_shared_expert", 1, 1, Config::widest / experts.width);
    experts.sharedWidth *= config.flag("use_mixed_mlp_moe", false) ? shared : 0;
    config.forAllLayers("moe_intermediate_size", experts.width, experts.width, experts.width);
  }
  bool isDense = original && experts.router.experts == 1;
  stack.assign(isDense ? Layer{&attention, &mlp} : Layer{&attention, &experts});
  return buildDecoder(stack, {.vocabulary = 290943, .paddingToken = 0});
}

} // namespace

ModelOutput buildHunyuanMoe(ModelBuilder &b, Config &config) {
  return buildAnyHunyuan(b, config, false, config.either("num_local_experts", "num_experts"),
                         config.either("num_experts_per_tok", "moe_topk"));
}

ModelOutput buildHunyuan(ModelBuilder &b, Config &config) {
  for (const char *key : {"use_mla", "mlp_bias", "moe_drop_tokens", "group_limited_greedy",
                          "add_classification_head", "position_embedding_xdrope"})
    config.refuseUnless(key, false);
  config.refuseUnless("vit_type", nullptr);
  config.refuseUnless("norm_topk_prob", true);
  config.refuseUnless("routed_scaling_factor", 1);
  config.refuseUnless("moe_layer_num_skipped", 0);
  config.refuseUnless("norm_type", "rms");
  config.refuseUnless("use_rotary_pos_emb", true);
  return buildAnyHunyuan(b, config, true, "num_experts", "moe_topk");
}

} // namespace lfc::models
