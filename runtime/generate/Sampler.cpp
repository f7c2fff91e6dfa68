#include "runtime/generate/Sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_set>
#include <vector>

namespace lfc::runtime {

int32_t likeliest(std::span<const float> logits) {
  return static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
}

double logSumExp(std::span<const float> logits) {
  float largest = logits[likeliest(logits)];
  double sum = 0;
  for (float logit : logits)
    sum += std::exp(logit - largest);
  return largest + std::log(sum);
}

void penalizeRepetition(std::span<float> logits, std::span<const int32_t> seen, float penalty) {
  if (penalty == 1)
    return;
  for (int32_t token : std::unordered_set(seen.begin(), seen.end()))
    logits[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
}

int32_t sample(std::span<const float> logits, const Sampling &settings, double uniform) {
  int32_t best = likeliest(logits);
  if (settings.temperature == 0)
    return best;
  auto weightOf = [&](int32_t token) {
    return std::exp((logits[token] - logits[best]) / settings.temperature);
  };
  std::vector<int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  auto isLikelier = [&](int32_t a, int32_t b) {
    return std::pair(logits[b], a) < std::pair(logits[a], b);
  };
  if (settings.topK > 0 && settings.topK < tokens.size()) {
    std::ranges::partial_sort(tokens, tokens.begin() + static_cast<int64_t>(settings.topK),
                              isLikelier);
    tokens.resize(settings.topK);
  }
  double total = 0;
  for (int32_t token : tokens)
    total += weightOf(token);

  if (settings.topP < 1) {
    // A heap, since the few likeliest of a large vocabulary are nearly always enough.
    auto isLessLikely = [&](int32_t a, int32_t b) { return isLikelier(b, a); };
    std::ranges::make_heap(tokens, isLessLikely);
    auto rest = tokens.end();
    double kept = 0;
    do {
      std::pop_heap(tokens.begin(), rest--, isLessLikely);
      kept += weightOf(*rest);
    } while (rest != tokens.begin() && kept < settings.topP * total);
    tokens.erase(tokens.begin(), rest);
    total = kept;
  }
  double left = uniform * total;
  for (int32_t token : tokens)
    if (left -= weightOf(token); left < 0)
      return token;
  return best;
}

} // namespace lfc::runtime
