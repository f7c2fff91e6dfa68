#pragma once

#include "runtime/train/Start.h"

namespace lfc::runtime {

/// What a loss is a mean over: pairs, or else the tokens that count.
double divisorOf(const schema::Artifact &artifact, const Batch &batch);

/// Trains on a batch, and moves the position past it. The record lacks the step's time and the
/// devices' bytes. `next` is as for `Stepper::train`.
StepRecord advance(Start &start, const Batch &batch, std::optional<Batch> next = std::nullopt);

} // namespace lfc::runtime
