// The model that a run starts from may be another run's checkpoint, which that run follows with
// newer ones and then prunes. All ranks call these together.

#pragma once

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/train/RunContext.h"

namespace lfc::runtime {

/// Where `model` has come to stand for a newer checkpoint, gives the options with the model that
/// the run in `folder` began with. Throws InputError if a new run's output is a model's folder.
RunOptions withOwnParent(RunOptions options, const RunFolder &folder, Job &job, Log &log);

/// An adapter is of no use without its base, so this keeps that from being pruned.
void keepBase(const RunContext &context);

} // namespace lfc::runtime
