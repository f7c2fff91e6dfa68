// The time of a step, from playing an artifact's own commands and schedule against a cluster.

#pragma once

#include "tools/lib/planner/costs/Playback.h"
#include "tools/lib/planner/costs/Traffic.h"

namespace lfc::costs {

/// Seconds, by what a rank does meanwhile. `fallbacks` are the matmuls and attention that use
/// no tensor cores, and `communication` is what arithmetic does not hide.
struct Spending {
  double matmuls = 0, attention = 0, fallbacks = 0, kernels = 0, communication = 0, idle = 0;
  /// On the completions that the step trains on, all kinds of work together.
  double sampling = 0;
};

struct TaskTime {
  /// When each command ends, from the task's start.
  std::vector<double> ends;
  Spending spending;
  /// How long its collectives occupy the links, which all channels share.
  LinkTime links;

  double seconds() const { return ends.empty() ? 0 : ends.back(); }
};

/// One token for each of a replica's sequences, where their caches are full.
struct DecodeStep {
  double seconds = 0;
  double bytes = 0; ///< that a rank reads and writes
};

struct Prediction {
  /// For each pipeline rank and task.
  std::vector<std::vector<TaskTime>> tasks;
  Timeline timeline;
  /// The mean of the ranks', which adds up to the step.
  Spending spending;
  std::optional<DecodeStep> decode; ///< where training samples

  double stepSeconds() const { return timeline.end + spending.sampling; }
};

Prediction predictStep(const schema::Artifact &artifact, const Cluster &cluster);

/// What the prediction takes for granted, as sentences.
std::vector<std::string> assumptionsOf(const schema::Artifact &artifact, const Cluster &cluster,
                                       const Prediction &prediction);

} // namespace lfc::costs
