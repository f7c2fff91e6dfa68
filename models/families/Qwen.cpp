#include "models/blocks/Decoder.h"
#include "models/families/Families.h"

namespace lfc::models {
namespace {

Decoder readQwen(Config &config) {
  // Published configs give a window even where it is turned off.
  bool slides = config.flag("use_sliding_window", false);
  if (!slides && config.has("sliding_window"))
    config.hide("sliding_window", "use_sliding_window: false");
  return {.vocabulary = 151936,
          .intermediate = 22016,
          .maxPositions = 32768,
          .kvHeads = 32,
          .window = slides ? readWindow(config) : std::nullopt,
          .firstSlidingLayer = config.integer("max_window_layers", 28, 0, INT32_MAX)};
}

} // namespace

ModelFacts buildQwen2(ModelBuilder &b, Config &config) {
  Decoder family = readQwen(config);
  family.qkvBias = true;
  return buildDecoder(b, config, family);
}

ModelFacts buildQwen3(ModelBuilder &b, Config &config) {
  Decoder family = readQwen(config);
  family.headSize = 128;
  family.qkvBias = family.outputBias = config.flag("attention_bias", false);
  family.qkNorm = true;
  return buildDecoder(b, config, family);
}

} // namespace lfc::models
