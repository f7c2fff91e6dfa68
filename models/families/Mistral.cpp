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

} // namespace lfc::models
