#pragma once

#include "runtime/checkpoint/RunState.h"
#include "runtime/data/Dataset.h"
#include "runtime/options/RunOptions.h"

#include <limits>

namespace lfc::runtime {

/// Random numbers take the step as 32 bits.
constexpr uint64_t maxSteps = std::numeric_limits<uint32_t>::max();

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

/// Where a run ends, and its learning rates on the way.
struct Plan {
  uint64_t steps = 0;
  /// No batch reaches past this sequence. Only `epochs` sets a limit.
  uint64_t endSequence = 0;
  LearningRate learningRate;
};

/// Each batch serves `iterations` steps. Throws InputError if the run would end before `position`,
/// or never.
Plan planRun(const RunOptions &options, const Dataset &data, uint64_t batchSize,
             const Position &position, uint64_t iterations = 1);

} // namespace lfc::runtime
