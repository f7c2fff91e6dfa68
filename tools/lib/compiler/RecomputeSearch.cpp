#include "tools/lib/compiler/RecomputeSearch.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace lfc {

RecomputeSearch::RecomputeSearch(const std::vector<std::vector<int64_t>> &layersOfRanks,
                                 uint64_t limit)
    : limit(limit) {
  for (const std::vector<int64_t> &layers : layersOfRanks)
    ladders.push_back({layers});
}

Recomputation RecomputeSearch::proposal() const {
  Recomputation proposed;
  for (const Ladder &ladder : ladders)
    for (int64_t place = 0, count = std::ssize(ladder.layers); place < count; ++place) {
      size_t layer = ladder.layers[place];
      proposed.layers.resize(std::max(proposed.layers.size(), layer + 1), "none");
      proposed.layers[layer] = place < ladder.step - count ? "full"
                               : place < ladder.step       ? "selective"
                                                           : "none";
    }
  return proposed;
}

int64_t RecomputeSearch::nextStep(Ladder &ladder) const {
  if (!ladder.tooLittle)
    return 0;
  int64_t low = ladder.tooLittle->step, half = std::ssize(ladder.layers);
  if (!ladder.enough)
    return low < half ? half : 2 * half;
  int64_t high = ladder.enough->step;
  if (high == low + 1)
    return high;
  // Where memory does not fall evenly, as when the optimizer sets the peak, halving ends it.
  double share = ++ladder.guesses > 3 ? 0.5
                                      : double(ladder.tooLittle->bytes - limit) /
                                            double(ladder.tooLittle->bytes - ladder.enough->bytes);
  return std::clamp(low + std::lround(std::ceil(share * double(high - low))), low + 1, high - 1);
}

bool RecomputeSearch::revise(std::span<const uint64_t> bytesOfRanks) {
  for (size_t rank = 0; rank < ladders.size(); ++rank) {
    Ladder &ladder = ladders[rank];
    Trial trial{ladder.step, bytesOfRanks[rank]};
    (trial.bytes <= limit ? ladder.enough : ladder.tooLittle) = trial;
    // Ranks share some offsets, so one's step can undo what was enough for another.
    if (trial.bytes > limit && ladder.enough && ladder.enough->step <= trial.step)
      ladder.enough.reset();
  }
  bool isHopeless = std::ranges::any_of(ladders, [](const Ladder &ladder) {
    return ladder.tooLittle && ladder.tooLittle->step == 2 * std::ssize(ladder.layers);
  });
  bool moves = false;
  for (Ladder &ladder : ladders)
    if (!isHopeless || !ladder.enough) {
      int64_t next = nextStep(ladder);
      moves |= std::exchange(ladder.step, next) != next;
    }
  return moves;
}

std::string describe(const Recomputation &recomputation) {
  const std::vector<std::string> &layers = recomputation.layers;
  if (layers.empty())
    return recomputation.mode;
  if (std::ranges::count(layers, layers.front()) == std::ssize(layers))
    return layers.front();
  std::string text;
  for (const char *mode : {"full", "selective"})
    if (auto count = std::ranges::count(layers, mode))
      text += (text.empty() ? "" : " and ") + (mode + (" in " + std::to_string(count)));
  return text + " of " + std::to_string(layers.size()) + " layers";
}

} // namespace lfc
