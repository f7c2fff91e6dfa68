#include "models/families/Common.h"

namespace lfc::models {

ModelOutput buildMistral(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config);
  Attention attention(
      stack, {.kvHeads = 8, .rope = {.maxPositions = 131072}, .window = readWindow(config)});
  Mlp mlp(stack, {.width = 14336});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, {.vocabulary = 32000});
}

ModelOutput buildMixtral(ModelBuilder &b, Config &config) {
  config.refuseUnless("layer_types", nullptr);
  LayerStack stack(b, config, {.norm = {.epsilon = 1e-5}});
  Attention attention(stack, {.kvHeads = 8,
                              .rope = {.maxPositions = 131072, .theta = 1e6},
                              .window = readWindow(config, std::nullopt)});
  Mlp mlp(stack, {.width = 14336, .module = ".block_sparse_moe"});
  Experts experts(mlp, config.either("num_experts", "num_local_experts"), 8, "num_experts_per_tok",
                  2);
  experts.router.renormalizes = true;
  experts.router.balanceLoss = config.fraction("router_aux_loss_coef", 0.001);
  experts.jitter = config.fraction("router_jitter_noise", 0);
  experts.matrices = {"w1", "w3", "w2"};
  b.facts.renamed = {".block_sparse_moe.=.mlp."};
  stack.assign({&attention, &experts});
  return buildDecoder(stack, {.vocabulary = 32000});
}

} // namespace lfc::models
