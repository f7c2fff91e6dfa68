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

  /// The same rows each time, none of them twice. Empty if there is no validation data.
  Batch validationBatch() const {
    if (!data.validation)
      return {};
    uint64_t rows = options.eval.batches * artifact.global_batch_size();
    return {&*data.validation, 0, std::min(rows, data.validation->epochRows().value_or(rows))};
  }
};

} // namespace lfc::runtime
