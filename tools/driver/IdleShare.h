#pragma once

#include "runtime/artifact/Artifact_generated.h"

namespace lfc::driver {

/// The share of a training step that the pipeline's ranks spend waiting, if each of a task's parts
/// takes one unit of time and nothing else takes any. Throws InputError if the step never ends.
double idleShare(const schema::Artifact &artifact);

} // namespace lfc::driver
