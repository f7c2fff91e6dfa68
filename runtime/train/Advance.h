#pragma once

#include "runtime/train/Start.h"

namespace lfc::runtime {

/// Trains on a batch, and moves the position past it. The record lacks the step's time and the
/// devices' bytes. `next` is as for `Stepper::train`.
StepRecord advance(Start &start, const Batch &batch, std::optional<Batch> next = std::nullopt);

} // namespace lfc::runtime
