#pragma once

#include "runtime/support/File.h"

#include <cstdint>
#include <filesystem>
#include <optional>

namespace lfc::runtime {

struct StepRecord {
  uint64_t step = 0;
  float loss = 0;
  float gradNorm = 0;
  double learningRate = 0;
  uint64_t tokens = 0; ///< the targets that this step counted
  uint64_t totalTokens = 0;
  double seconds = 0; ///< without validation and saving
  uint64_t deviceBytes = 0;
  /// Means over the rows that count, for a model with experts.
  std::optional<float> balanceLoss, zLoss, busiestExpert;
  std::optional<float> validationLoss;
  bool skipped = false;
};

/// metrics.jsonl.
class MetricsFile {
public:
  /// Cuts off the lines after `lastStep`, which a run that was killed has left.
  MetricsFile(const std::filesystem::path &path, uint64_t lastStep);

  /// One write, and no allocation.
  void append(const StepRecord &record);
  void sync() { file.sync(); }

private:
  OutputFile file;
};

} // namespace lfc::runtime
