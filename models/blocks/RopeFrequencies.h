// RoPE's frequencies, from a config's settings in their old or their new form.

#pragma once

#include "models/Config.h"

namespace lfc::models {

/// A family's defaults, and where transformers reads its settings in a way of their own.
struct RopeSettings {
  enum class Dialect {
    Common,
    Fixed,      ///< The config has no say.
    Phi3,       ///< `su` and `yarn` are older names of `longrope`.
    Phimoe,     ///< The config gives both attention factors.
    Hunyuan,    ///< `dynamic` with an `alpha` is one fixed stretch.
    Gemma4,     ///< It has `proportional`, and little else.
    DeepseekV4, ///< In the old form, `yarn` has no attention factor unless it names one.
  };

  int64_t maxPositions = 2048;
  double theta = 1e4;
  /// Element 2i pairs with 2i + 1, rather than i with i + size / 2.
  bool interleaved = false;
  /// The part of a head that is rotated, in the families that have `partial_rotary_factor`.
  std::optional<double> rotaryFactor;
  Dialect dialect = Dialect::Common;
  /// `mrope_section`: how many frequencies follow each of a token's several positions.
  std::vector<int64_t> sections;
  /// Whether the frequencies follow those in turn, and not section by section.
  bool interleavesSections = false;
  /// Positions are divided by this.
  double positionDivisor = 1;
  /// In a family that has settings for each type of layer: which these are. In the old form,
  /// `rope_scaling` is for the `scaledType` alone.
  llvm::StringRef layerType, scaledType = "full_attention";
  llvm::StringRef thetaKey = "rope_theta";
  /// Whether it reads `llama_4_scaling_beta`.
  bool scalesQueries = false;
  /// For a config that has no object with RoPE's settings.
  nlohmann::json fallback = nlohmann::json::object();
};

/// What `longrope` and `dynamic` change for a sequence of more than `threshold` tokens.
struct LongSequences {
  int64_t threshold = 0;
  llvm::SmallVector<float> frequencies;
  double attentionFactor = 1;
  /// The last frequency is divided by 1 + growth x (length / threshold - 1), the first is kept, and
  /// the logarithms of the divisors in between are evenly spaced.
  double growth = 0;
};

struct RopeFrequencies {
  llvm::SmallVector<float> frequencies;
  double attentionFactor = 1; ///< on cosines and sines
  /// What latent attention multiplies its scale by, under YaRN.
  double scoreFactor = 1;
  /// Under M-RoPE: which of a token's positions each frequency follows.
  llvm::SmallVector<int32_t> axes;
  std::optional<LongSequences> whenLong;
  /// Queries are multiplied by 1 + `queryGain` x log(1 + floor(position / `queryPeriod`)).
  double queryGain = 0;
  int64_t queryPeriod = 1;
};

/// base^(-i / count) for each i below `count`.
llvm::SmallVector<float> fallingFrequencies(float base, int64_t count);

RopeFrequencies readRopeFrequencies(Config &config, const RopeSettings &settings, int64_t headSize);

} // namespace lfc::models
