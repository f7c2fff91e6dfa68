#include "models/families/Common.h"

namespace lfc::models {

namespace {

/// `outer` is the config around this one, if there is one.
ModelOutput buildAnyMistral(ModelBuilder &b, Config &config, bool isMinistral3, Config *outer) {
  LayerStack stack(b, config,
                   isMinistral3 ? StackSettings{.depth = 34, .norm = {.epsilon = 1e-5}}
                                : StackSettings());
  Decoder decoder = isMinistral3 ? Decoder{.vocabulary = 131072, .paddingToken = 11}
                                 : Decoder{.vocabulary = 32000};
  if (outer)
    nestBesideTower(*outer, stack, decoder);
  Attention attention(
      stack, isMinistral3
                 ? AttentionSettings{.kvHeads = 8,
                                     .headSize = 128,
                                     .rope = {.maxPositions = 262144, .scalesQueries = true},
                                     .window = readWindow(config, std::nullopt)}
                 : AttentionSettings{.kvHeads = 8,
                                     .rope = {.maxPositions = 131072},
                                     .window = readWindow(config)});
  Mlp mlp(stack, {.width = 14336});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, decoder);
}

} // namespace

ModelOutput buildMistral(ModelBuilder &b, Config &config) {
  return buildAnyMistral(b, config, false, nullptr);
}

ModelOutput buildMinistral3(ModelBuilder &b, Config &config) {
  return buildAnyMistral(b, config, true, nullptr);
}

ModelOutput buildMistral3(ModelBuilder &b, Config &config) {
  if (!config.has("text_config"))
    throw ConfigError("text_config is missing, which mistral3 needs; take the published model's");
  Config text = config.object("text_config");
  bool isMinistral3 = text.choice("model_type", "mistral", {"ministral3", "mistral"}) != "mistral";
  return buildAnyMistral(b, text, isMinistral3, &config);
}

ModelOutput buildMixtral(ModelBuilder &b, Config &config) {
  config.refuseUnless("layer_types", nullptr);
  LayerStack stack(b, config, {.norm = {.epsilon = 1e-5}});
  Attention attention(stack, {.kvHeads = 8,
                              .rope = {.maxPositions = 131072, .theta = 1e6},
                              .window = readWindow(config, std::nullopt)});
  Experts experts = mixtralExperts(stack, 14336, 8, 2);
  stack.assign({&attention, &experts});
  return buildDecoder(stack, {.vocabulary = 32000});
}

} // namespace lfc::models
