#pragma once

#include "tools/lib/planner/Layouts.h"

namespace lfc::plan {

/// A layout that has been compiled, and fits.
struct Choice {
  Layout layout;
  /// What its `recompute` came to.
  std::string recomputed;
  uint64_t peakBytes = 0;
  double stepSeconds = 0;
  std::vector<std::string> assumptions;
};

/// In commands that are planned, of which a core does some 10,000 a second.
inline constexpr uint64_t effortLimit = 320'000;

struct Findings {
  /// The fastest first.
  std::vector<Choice> choices;
  /// Each layout counts once for each way to save memory.
  size_t layouts = 0, compiled = 0;
  uint64_t effort = 0;
  /// The least that any compiled layout needs.
  std::optional<uint64_t> leastBytes;
};

/// Compiles the most promising layouts until it has `wanted` and no other promises better, or it
/// has spent a fixed effort. So the result does not depend on this machine's speed or its cores.
/// Throws InputError if the compiler refuses each for a reason other than memory.
Findings search(const Problem &problem, size_t wanted);

/// Saves all the memory that it may, stops at the first that fits, and compiles none whole if none
/// comes near.
Findings findAny(const Problem &problem);

} // namespace lfc::plan
