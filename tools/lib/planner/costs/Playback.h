// Plays the pipeline ranks' steps against each other.

#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <vector>

namespace lfc::costs {

/// The time that each of a program's tasks and transfers takes.
struct Durations {
  std::vector<double> tasks, transfers;
};

/// When a task ran, by its place among the step's invocations.
struct Span {
  uint32_t invocation = 0;
  double start = 0, end = 0;
};

struct Timeline {
  /// For each pipeline rank, in order.
  std::vector<std::vector<Span>> ranks;
  double end = 0;

  /// The share of all ranks' time in which they run no task.
  double idleShare() const;
};

/// A channel's n-th send meets its n-th receive, and the message travels once both have started and
/// the one before it has arrived. Throws InputError if the step never ends.
Timeline play(const schema::Artifact &artifact, const std::vector<Durations> &ofRanks);

/// The idle share if each of a task's parts takes one unit of time, and nothing else takes any.
double idleShare(const schema::Artifact &artifact);

} // namespace lfc::costs
