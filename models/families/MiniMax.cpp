#include "models/families/Common.h"

namespace lfc::models {

ModelOutput buildMiniMaxM2(ModelBuilder &b, Config &config) {
  // The makers' keys, of which transformers has only the published values.
  config.refuseUnless("use_qk_norm", true);
  config.refuseUnless("qk_norm_type", "per_layer");
  config.refuseUnless("use_routing_bias", true);
  config.refuseUnless("scoring_func", "sigmoid");
  config.refuseUnless("shared_intermediate_size", 0);
  config.refuseUnless("sliding_window", nullptr);
  LayerStack stack(b, config, {.hidden = 3072, .depth = 62});
  Attention attention(stack, {.heads = 48,
                              .kvHeads = 8,
                              .headSize = 128,
                              .rope = {.maxPositions = 196608, .theta = 5e6, .rotaryFactor = 1},
                              .queryNorm = ".q_norm",
                              .keyNorm = ".k_norm",
                              .normsAcrossHeads = true});
  Experts experts = mixtralExperts(stack, 1536, 256, 8);
  experts.router.score = Router::Score::Sigmoid;
  experts.router.biasName = ".e_score_correction_bias";
  experts.router.biasShape = {experts.router.experts};
  stack.assign({&attention, &experts});
  return buildDecoder(stack, {.vocabulary = 200064});
}

} // namespace lfc::models
