#pragma once

#include "runtime/rollouts/Rewards.h"

namespace lfc::runtime {

/// Turns a run's prompts into the completions that it trains on, with the weights that are on the
/// devices. All ranks make each call together, and share its errors.
class Rollouts {
public:
  /// `python` and `steps` are for `Rewards`. Throws InputError.
  Rollouts(const schema::Artifact &artifact, const RunOptions &options, Stepper &stepper, Job &job,
           const std::vector<std::string> &python, uint64_t steps);

  /// Whether a step takes new completions, and is no further iteration on the last ones.
  bool samplesIn(uint64_t step) const {
    return (step - 1) % artifact.rollouts()->iterations() == 0;
  }
  /// The step's batch. It reads the prompts only if it samples. Throws RewardFailure.
  Batch take(const Batch &prompts, uint64_t step);
  /// Those of that step: its completions' if they are new, and then `others`.
  std::span<const Metric> metricsWith(std::span<const Metric> others);

  /// On rank 0: the last completions, as rollouts.jsonl has them.
  const std::string &lines() const { return text; }
  /// Takes such lines up again, for the iterations that are left. Throws InputError.
  void resume(const std::string &saved);

  /// The mean reward of the prompts' completions, or without rewards their mean loss. The random
  /// numbers are the same each time.
  double validate(const Batch &prompts, uint64_t step);

private:
  /// Completions as a data set.
  struct Set {
    explicit Set(const schema::Artifact &artifact);
    Batch batch() const { return completions->choose(data); }

    std::shared_ptr<Completions> completions;
    Dataset data;
  };

  /// Gives each completion's reward, and on rank 0 fills `verdicts`.
  std::vector<double> judge(const Set &set, uint64_t step, std::vector<Verdict> &verdicts);
  void describeSampling(double seconds);
  void describeRewards(std::span<const Verdict> verdicts);
  void writeLines(std::span<const Verdict> verdicts, uint64_t step);

  const schema::Artifact &artifact;
  const float temperature;
  Stepper &stepper;
  Job &job;
  CachedSequences sequences;
  std::optional<Rewards> rewards; ///< on rank 0
  Set trained;
  std::string text;
  std::vector<std::pair<std::string, float>> figures;
  std::vector<Metric> metrics;
};

} // namespace lfc::runtime
