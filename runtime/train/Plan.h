#pragma once

#include "runtime/checkpoint/RunState.h"
#include "runtime/data/Dataset.h"
#include "runtime/train/RunOptions.h"
#include "runtime/train/Schedule.h"

#include <cstdint>
#include <limits>

namespace lfc::runtime {

/// Random numbers take the step as 32 bits.
constexpr uint64_t maxSteps = std::numeric_limits<uint32_t>::max();

/// Where a run ends, and its learning rates on the way.
struct Plan {
  uint64_t steps = 0;
  /// No batch reaches past this sequence. Only `epochs` sets a limit.
  uint64_t endSequence = 0;
  LearningRate learningRate;
};

/// Throws InputError if the run would end before `position`, or never.
Plan planRun(const RunOptions &options, const Dataset &data, uint64_t batchSize,
             const Position &position);

} // namespace lfc::runtime
