#pragma once

#include "runtime/support/Log.h"
#include "runtime/train/Metrics.h"

#include <cstdint>

namespace lfc::runtime {

/// Shows loss, speed, utilisation and time left, as often as a person can read. Allocates nothing.
class Progress {
public:
  /// `peakSeconds` is what a step would take at the devices' peak, or 0 if that is unknown.
  Progress(Log &log, uint64_t steps, double peakSeconds)
      : log(log), steps(steps), peakSeconds(peakSeconds) {}

  void show(const StepRecord &record);

private:
  Log &log;
  uint64_t steps;
  double peakSeconds;
  uint64_t stepsSeen = 0;
  double stepSeconds = 0; ///< a moving average
  double secondsUnshown = 0;
};

} // namespace lfc::runtime
