#include "models/families/Common.h"

namespace lfc::models {

ModelOutput buildLlama(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config);
  Attention attention(stack, {.keys = {.bias = "attention_bias"}});
  Mlp mlp(stack, {.bias = config.flag("mlp_bias", false)});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, {.vocabulary = 32000});
}

} // namespace lfc::models
