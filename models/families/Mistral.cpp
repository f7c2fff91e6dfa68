#include "models/blocks/Decoder.h"
#include "models/families/Families.h"

namespace lfc::models {

ModelFacts buildMistral(ModelBuilder &b, Config &config) {
  return buildDecoder(b, config,
                      {.vocabulary = 32000,
                       .intermediate = 14336,
                       .maxPositions = 131072,
                       .kvHeads = 8,
                       .window = readWindow(config)});
}

ModelFacts buildMixtral(ModelBuilder &b, Config &config) {
  config.refuseUnless("layer_types", nullptr);
  Experts experts(config, config.either("num_experts", "num_local_experts"), 8,
                  "num_experts_per_tok", 2);
  experts.width = config.width("intermediate_size", 14336);
  experts.router.renormalizes = true;
  experts.router.balanceLoss = config.share("router_aux_loss_coef", 0.001);
  experts.jitter = config.share("router_jitter_noise", 0);
  experts.module = ".block_sparse_moe";
  experts.matrices = {"w1", "w3", "w2"};
  ModelFacts facts = buildDecoder(b, config,
                                  {.vocabulary = 32000,
                                   .intermediate = 14336,
                                   .maxPositions = 131072,
                                   .kvHeads = 8,
                                   .norm = {.epsilon = 1e-5},
                                   .rotary = {.theta = 1e6},
                                   .window = readWindow(config, std::nullopt),
                                   .experts = experts});
  facts.renamed = {".block_sparse_moe.=.mlp."};
  return facts;
}

} // namespace lfc::models
