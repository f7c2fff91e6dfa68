#pragma once

#include "runtime/train/Checkpointer.h"

namespace lfc::runtime {

/// A run of one rank whose caller brings the sequences, and says when to step and to save. It
/// handles no signal. With an empty `output` it reads and writes no folder of its own. Calls may
/// come from any thread, one at a time.
class Session {
public:
  /// Resumes as `train` does. The artifact must outlive it. Throws InputError.
  Session(const schema::Artifact &artifact, RunOptions options);
  ~Session();

  /// Sequences of `seq_length`, up to a global batch. A negative target does not count.
  void feed(std::span<const int32_t> tokens, std::span<const int32_t> targets);
  /// On the sequences that were last fed.
  StepRecord step();
  fs::path save();

  const Position &position() const { return start.state.position; }
  /// What a checkpoint holds: the weights, and then the optimizer's state.
  const std::vector<TensorTable::Entry> &tensors() const { return entries; }
  void read(const TensorTable::Entry &tensor, std::span<float> values);

private:
  class FedSequences;

  Start begin();

  const schema::Artifact &artifact;
  RunOptions options;
  Environment environment;
  Log log;
  std::shared_ptr<FedSequences> sequences;
  Data data;
  RunContext context;
  std::unique_ptr<RunFolder> folder;
  Start start;
  std::optional<MetricsFile> metrics;
  std::vector<TensorTable::Entry> entries;
  std::optional<Checkpointer> checkpointer;
};

} // namespace lfc::runtime
