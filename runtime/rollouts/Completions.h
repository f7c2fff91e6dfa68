#pragma once

#include "runtime/data/Prompts.h"
#include "runtime/generate/Sequences.h"

namespace lfc::runtime {

struct Completion {
  std::shared_ptr<const Prompt> prompt;
  /// The prompt's, and then its own.
  std::vector<int32_t> tokens;
  /// For each of its own.
  std::vector<float> logProbabilities;
  /// Summed over its own.
  double entropy = 0;
  float advantage = 0;

  size_t size() const { return logProbabilities.size(); }
  std::span<const int32_t> own() const { return std::span(tokens).last(size()); }
  bool hasStopped() const {
    return size() > 0 && std::ranges::count(prompt->stops, tokens.back()) > 0;
  }
};

/// A batch of completions, each prompt's together, as sequences to train on.
class Completions final : public SequenceSource {
public:
  explicit Completions(const schema::Artifact &artifact) : artifact(artifact) {}

  /// Replaces them with a group for each prompt. A completion's random numbers depend on the step
  /// and on its number, which counts from `firstNumber`. All ranks call it together.
  void sample(const Batch &prompts, CachedSequences &sequences,
              const CachedSequences::Drawing &drawing, uint64_t firstNumber = 0);

  /// Chooses those that are worth a training pass, which the numbers below then count. `data` is
  /// the data set that reads them.
  Batch choose(const Dataset &data);

  uint64_t sequenceCount() const override { return artifact.global_batch_size(); }
  void read(uint64_t number, Sequence &sequence) const override;
  SequenceSize sizeOf(uint64_t number) const override;
  uint64_t sharedTokens(uint64_t number) const override;
  const std::string &fingerprint() const override { return name; }

  std::vector<Completion> all;

private:
  const schema::Artifact &artifact;
  std::vector<const Completion *> chosen;
  std::string name = "completions";
};

} // namespace lfc::runtime
