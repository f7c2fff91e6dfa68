#pragma once

#include "runtime/train/RunOptions.h"

#include <cstdint>

namespace lfc::runtime {

constexpr double defaultLearningRate = 3e-4;

/// A learning-rate schedule with every `auto` resolved.
struct LearningRate {
  /// Throws InputError if the decay does not fit in the schedule.
  LearningRate(const OptimizerOptions &options, uint64_t runSteps);

  /// Steps count from 1. The warm-up's last step has `peak`, and a decay's last has `least`.
  double at(uint64_t step) const;

  Schedule schedule;
  DecayShape decayShape;
  double peak;
  double least;
  uint64_t warmupSteps;
  uint64_t scheduleSteps;
  uint64_t decaySteps;
};

} // namespace lfc::runtime
