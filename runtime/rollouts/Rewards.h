#pragma once

#include "runtime/rollouts/Completions.h"
#include "runtime/support/Subprocess.h"

namespace lfc::runtime {

/// A reward has failed. The weights are those of the last step, and may be saved.
struct RewardFailure : RunError {
  using RunError::RunError;
};

struct Verdict {
  std::string prompt, completion; ///< as text
  /// One for each of `grpo.rewards`; NaN where it had no opinion.
  std::vector<double> rewards;
  /// Their weighted sum; NaN if all are.
  double reward = 0;
  /// A JSON object, with the columns that the rewards logged.
  std::string extra;
};

/// The rewards of a run, which a process of lfc's Python package has workers for. One rank has it.
class Rewards {
public:
  /// `python` starts that package. Throws InputError for a reward that does not load.
  Rewards(const schema::Artifact &artifact, const RunOptions &options,
          std::vector<std::string> python, uint64_t steps);

  /// Throws RewardFailure.
  std::vector<Verdict> judge(std::span<const Completion> completions, uint64_t step);

  /// Fit for metrics' names.
  std::vector<std::string> names;
  /// What the rewards logged in the last call.
  std::map<std::string, float> logged;

private:
  const RunOptions &options;
  Coprocess workers;
};

/// How much better each reward is than the others of its group, in their standard deviations. NaN
/// counts for nothing.
std::vector<float> advantagesOf(std::span<const double> rewards, uint64_t groupSize);

/// Of those that are not NaN; the deviation with Bessel's correction.
struct Moments {
  explicit Moments(std::span<const double> values);

  double mean = 0, deviation = 0;
};

} // namespace lfc::runtime
