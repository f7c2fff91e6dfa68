#pragma once

#include "runtime/device/gpu/base/Gpu.h"
#include "runtime/device/gpu/base/PlanKey.h"
#include "runtime/ranks/Job.h"

#include <map>

namespace lfc::runtime::gpu {

/// Less of a gain over an earlier candidate is noise.
inline constexpr double leastGain = 1.02;

/// The ways in which a library can do one problem within its workspace, its favourite first.
struct Candidates {
  size_t count;
  /// Makes a candidate the one that the problem's commands run. False if it cannot be used, which
  /// the first always can.
  std::function<bool(size_t)> choose;
  /// One of those commands.
  Enqueue run;
};

/// Chooses libraries' algorithms by timing them, or from the cache of earlier timings.
///
/// Algorithms round differently, and replicas must not drift apart. So only the first rank of each
/// pipeline rank times, all ranks take the same choices, and rank 0 alone writes the cache.
class Tuner {
public:
  explicit Tuner(Gpu &gpu) : gpu(gpu) {}

  /// `library` holds its name and version. The problem's first candidate must be the chosen one.
  /// After `settle` the arena is in use, so nothing is timed, and that choice stands.
  void add(std::string_view library, const PlanKey &problem, Candidates candidates);

  /// All ranks call it together, before anything is in the arena. It leaves numbers there.
  void settle(Job &job, int pipelineRanks);

  /// Calls `use(n)` with each problem on its n-th candidate, or on its first if it cannot use that,
  /// for 0 and each n that some problem can use.
  void forEachChoice(const std::function<void(size_t)> &use) const;

private:
  /// A line for each problem: its name, the choice, and whether that was timed just now.
  std::string propose() const;
  size_t fastestOf(const Candidates &candidates) const;

  Gpu &gpu;
  /// By their names in the cache.
  std::map<std::string, Candidates> problems;
};

} // namespace lfc::runtime::gpu
