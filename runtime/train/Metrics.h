#pragma once

#include "runtime/step/Stepper.h"
#include "runtime/train/EventFile.h"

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
  uint64_t inputTokens = 0;      ///< the real tokens that it read
  double padding = 0, flops = 0; ///< as `Workload` has them
  std::span<const Metric> metrics;
  std::optional<float> validationLoss, validationAccuracy, validationReward;
  bool skipped = false;

  /// Whether it was skipped for this reason.
  bool hasNoTarget() const { return skipped && tokens == 0; }
};

/// Opens a file of JSON lines that begin with their step, and cuts off those after `lastStep`,
/// which a run that was killed has left.
OutputFile continueLog(const fs::path &path, uint64_t lastStep);

/// metrics.jsonl, and the same for TensorBoard in a folder beside it.
class MetricsFile {
public:
  MetricsFile(const fs::path &path, uint64_t lastStep);

  /// Allocates nothing, unless a step has dozens of metrics, and then only once.
  void append(const StepRecord &record);
  void sync() { file.sync(); }

private:
  OutputFile file;
  EventFile events;
  std::string line; ///< kept for its capacity
};

} // namespace lfc::runtime
