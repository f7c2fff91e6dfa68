#pragma once

#include "runtime/support/Log.h"
#include "runtime/train/Metrics.h"

namespace lfc::runtime {

/// Shows loss, speed, MFU and time left, as often as a person can read. Allocates nothing.
class Progress {
public:
  /// `peakFlops` is that of all devices together, or 0 if it is unknown.
  Progress(Log &log, uint64_t steps, double peakFlops)
      : log(log), steps(steps), peakFlops(peakFlops) {}

  void show(const StepRecord &record);

private:
  Log &log;
  uint64_t steps;
  double peakFlops;
  uint64_t stepsSeen = 0;
  double stepSeconds = 0, stepTokens = 0, stepFlops = 0; ///< moving averages
  double secondsUnshown = 0;
};

} // namespace lfc::runtime
