#include "models/families/Common.h"

namespace lfc::models {

ModelOutput buildSmolLm3(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config, {.hidden = 2048, .depth = 36});
  // Despite its name, the list has a 1 for each layer that has RoPE.
  const std::vector<int64_t> listed = config.integers("no_rope_layers");
  const int64_t interval = config.size("no_rope_layer_interval", 4);
  if (!listed.empty())
    config.hide("no_rope_layer_interval", "no_rope_layers");
  if (!listed.empty() && std::ssize(listed) < stack.depth)
    throw ConfigError("no_rope_layers has {0} entries, but needs one for each of the {1} layers",
                      listed.size(), stack.depth);
  auto rotates = [&](int64_t layer) {
    return listed.empty() ? (layer + 1) % interval != 0 : listed[layer] != 0;
  };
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
