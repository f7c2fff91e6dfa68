#pragma once

#include "runtime/data/Dataset.h"
#include "runtime/train/Train.h"

namespace lfc::runtime {

/// What stays the same throughout a call of `train`.
struct RunContext {
  const schema::Artifact &artifact;
  const RunOptions &options;
  const Environment &environment;
  Job &job;
  const Data &data;
  Log &log;

  /// The data's sequences in a step. A prompt stands for all its completions.
  uint64_t batchSize() const {
    return artifact.global_batch_size() /
           (artifact.rollouts() ? artifact.rollouts()->generations() : 1);
  }

  /// The same sequences each time, none of them twice. Empty if there is no validation data.
  Batch validationBatch() const {
    if (!data.validation)
      return {};
    uint64_t sequences = options.eval.batches * batchSize();
    return {&*data.validation, 0,
            std::min(sequences, data.validation->epochSequences().value_or(sequences))};
  }
};

} // namespace lfc::runtime
