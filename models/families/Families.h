// The registry of families. This header needs no MLIR.

#pragma once

#include <span>
#include <string_view>

namespace lfc::models {

class Config;
class ModelBuilder;
struct ModelOutput;

/// Reads its config, builds one forward pass up to the head, and throws ConfigError if it cannot.
using BuildFamily = ModelOutput(ModelBuilder &b, Config &config);

struct Family {
  /// What the parity tests train beside lfc.
  enum class Reference { Transformers, Published };

  std::string_view modelType;
  BuildFamily *build;
  Reference reference;
  std::string_view summary;
  /// If lfc builds its vision tower: how the names of that one's modules begin, once it is loaded.
  std::array<std::string_view, 2> tower = {};
};

/// In the order of their names.
std::span<const Family> families();
/// Null if no family has this `model_type`.
const Family *findFamily(std::string_view modelType);

BuildFamily buildBaichuan, buildBloom, buildChatGlm, buildDeepseekV2, buildDeepseekV3,
    buildDeepseekV32, buildDeepseekV4, buildErnie, buildErnieMoe, buildGemma, buildGemma2,
    buildGemma3, buildGemma3Text, buildGemma4, buildGemma4Text, buildGlm, buildGlm4, buildGlm4Moe,
    buildGlm4MoeLite, buildGlmMoeDsa, buildGpt2, buildGpt2Moe, buildGptOss, buildGraniteMoeHybrid,
    buildGrok, buildHunyuan, buildHunyuanMoe, buildInternLm2, buildInternLm3, buildKimiLinear,
    buildLfm2, buildLlama, buildLlama4, buildLlama4Text, buildMamba2, buildMiniCpm, buildMiniCpm3,
    buildMiniMaxM2, buildMinistral3, buildMistral, buildMistral3, buildMixtral, buildNemotronH,
    buildOlmo2, buildOlmo3, buildPaddleOcr, buildPhi3, buildPhimoe, buildQwen2, buildQwen2Moe,
    buildQwen3, buildQwen35, buildQwen35Moe, buildQwen35MoeText, buildQwen35Text, buildQwen3Moe,
    buildQwen3Next, buildQwen3Vl, buildQwen3VlMoe, buildSmolLm3;

} // namespace lfc::models
