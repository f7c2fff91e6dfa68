#pragma once

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/checkpoint/RunState.h"
#include "runtime/train/RunContext.h"
#include "runtime/train/Stepper.h"

#include <span>

namespace lfc::runtime {

/// The pass was asked to stop, and has saved what it had. All ranks throw it together.
struct ScoringStopped : std::exception, SharedError {};

/// Scores these sequences under the weights on the devices, but for those that the `folder` has
/// scores of. Between two batches it saves there and stops as a run does between two steps. All
/// ranks call it together.
void runScoringPass(const RunContext &context, const RunState &state,
                    std::span<const Batch> batches, Stepper &stepper, RunFolder *folder);

} // namespace lfc::runtime
