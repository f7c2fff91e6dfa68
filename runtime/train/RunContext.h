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

  /// The same sequences each time, none of them twice. Empty if there is no validation data.
  Batch validationBatch() const {
    if (!data.validation)
      return {};
    uint64_t sequences = options.eval.batches * artifact.global_batch_size();
    return {&*data.validation, 0,
            std::min(sequences, data.validation->epochSequences().value_or(sequences))};
  }
};

} // namespace lfc::runtime
