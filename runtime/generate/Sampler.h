#pragma once

#include <cstdint>
#include <span>

namespace lfc::runtime {

/// Applied in this order, as transformers does.
struct Sampling {
  double temperature = 0; ///< 0 takes the likeliest token
  uint64_t topK = 0;      ///< 0 for all
  double topP = 1;
};

/// The first of the largest.
int32_t likeliest(std::span<const float> logits);
double logSumExp(std::span<const float> logits);

/// transformers' `repetition_penalty`, once for each token in `seen`. It precedes any sampling.
void penalizeRepetition(std::span<float> logits, std::span<const int32_t> seen, float penalty);

/// `uniform` lies in [0, 1).
int32_t sample(std::span<const float> logits, const Sampling &settings, double uniform);

} // namespace lfc::runtime
