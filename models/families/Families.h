// The registry of families. This header needs no MLIR.

#pragma once

#include <span>
#include <string_view>

namespace lfc::graph {
struct ModelFacts;
}

namespace lfc::models {

class Config;
class ModelBuilder;

/// Reads its config, builds one forward pass, and throws ConfigError if it cannot.
using BuildFamily = graph::ModelFacts(ModelBuilder &b, Config &config);

struct Family {
  /// What the parity tests train beside lfc.
  enum class Reference { Transformers, Published };

  std::string_view modelType;
  BuildFamily *build;
  Reference reference;
  std::string_view summary;
};

/// In the order of their names.
std::span<const Family> families();

BuildFamily buildBaichuan, buildBloom, buildChatGlm, buildDeepseekV2, buildDeepseekV3, buildErnie,
    buildErnieMoe, buildGemma, buildGemma2, buildGlm, buildGlm4, buildGpt2, buildGpt2Moe, buildGrok,
    buildHunyuan, buildHunyuanMoe, buildInternLm2, buildInternLm3, buildLlama, buildMamba2,
    buildMiniCpm, buildMiniCpm3, buildMistral, buildMixtral, buildPaddleOcr, buildPhi3, buildPhimoe,
    buildQwen2, buildQwen2Moe, buildQwen3, buildQwen3Moe;

} // namespace lfc::models
