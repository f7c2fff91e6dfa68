#include "models/families/Common.h"

namespace lfc::models {

ModelOutput buildSmolLm3(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config, {.hidden = 2048, .depth = 36});
  auto rotates = [layers = readRopeLayers(stack)](int64_t layer) -> bool { return layers[layer]; };
  Attention attention(stack, {.heads = 16,
                              .kvHeads = 4,
                              .rope = {.maxPositions = 32768, .theta = 2e6},
                              .window = config.flag("use_sliding_window", false)
                                            ? readWindow(config, std::nullopt)
                                            : std::nullopt,
                              .slides = std::not_fn(rotates),
                              .rotates = rotates,
                              .keys = {.bias = "attention_bias"}});
  Mlp mlp(stack, {.bias = config.flag("mlp_bias", false)});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack,
                      {.vocabulary = 128256, .paddingToken = 128004, .head = {.tied = true}});
}

} // namespace lfc::models
