#pragma once

#include "runtime/options/MemoryOptions.h"

#include <cstdint>
#include <optional>
#include <span>

namespace lfc {

/// Finds the least recomputation with which each pipeline rank fits, from the plans that it
/// proposes.
///
/// A rank of L layers climbs a ladder of 2L steps: its layers become `selective` one by one, and
/// then `full`. The earliest go first, since what they save is held for longest. Memory falls
/// almost evenly along each half, so a few plans are enough.
class RecomputeSearch {
public:
  /// Each rank's layers, in order.
  RecomputeSearch(const std::vector<std::vector<int64_t>> &layersOfRanks, uint64_t limit);

  /// At first, no recomputation.
  Recomputation proposal() const;
  /// Takes in what each rank needs under the proposal. False if that one stands: it is the least
  /// that fits, or some rank does not fit at the top of its ladder.
  bool revise(std::span<const uint64_t> bytesOfRanks);

private:
  struct Trial {
    int64_t step;
    uint64_t bytes;
  };
  struct Ladder {
    std::vector<int64_t> layers;
    int64_t step = 0;
    std::optional<Trial> tooLittle, enough;
    int guesses = 0;
  };

  int64_t nextStep(Ladder &ladder) const;

  std::vector<Ladder> ladders;
  uint64_t limit;
};

/// `none`, `selective`, `full`, or such as `selective in 12 of 32 layers`.
std::string describe(const Recomputation &recomputation);

} // namespace lfc
