// What the compiler tells the planner of a model and of its pipeline schedules, without compiling.

#pragma once

#include "runtime/options/Parallelism.h"

#include <array>
#include <functional>
#include <map>

namespace mlir {
class ModuleOp;
} // namespace mlir

namespace lfc {

/// An op that has FLOPs, in the forward pass of one sequence. Sizes are in elements.
struct OpSurvey {
  enum class Kind { Dense, Experts, Attention, Head } kind = Kind::Dense;
  double flops = 0, weights = 0, inputs = 0, outputs = 0;
  /// What the backward pass does for its results if `recompute` is none, selective or full.
  enum class Fate { Saved, Recomputed, Unread };
  std::array<Fate, 3> fates = {};

  auto operator<=>(const OpSurvey &) const = default;
};

struct ScheduleSurvey {
  struct Rank {
    double layers = 0;
    bool hasHead = false;
    /// Layers times micro-batches: the most that await input gradients, and only weight gradients.
    double inFlight = 0, deferred = 0;
  };
  std::vector<Rank> ranks;
  /// How long a rank idles in a step if stages are even, in its time for one micro-batch.
  double bubble = 0;
};

struct ModelSurvey {
  /// What `precision: auto` came to.
  std::string precision;
  int64_t layers = 0, experts = 0, kvHeads = 1;
  double tokens = 0, hidden = 0, vocabulary = 0;

  /// Parameters: of the layers but for experts, of experts, and of the embedding and the head.
  double layerParameters = 0, expertParameters = 0, outerParameters = 0;
  /// The share of them that has gradients and optimizer state.
  double trainedShare = 1;

  /// With how often each occurs.
  std::map<OpSurvey, double> ops;
  /// The elements of one sequence that ranks may exchange, over all layers.
  double queries = 0, keysAndValues = 0, routed = 0;

  /// Why a layout cannot work with a micro-batch size; empty if it can.
  std::function<std::string(const Parallelism &, int64_t)> findConflict;
  /// For a count of micro-batches. It keeps its answers, and is not for several threads at once.
  std::function<const ScheduleSurvey &(const Parallelism &, int64_t)> scheduleOf;
};

/// From the graph of one sequence, before it is partitioned. It merges the graph's projections.
ModelSurvey surveyModel(mlir::ModuleOp model);

} // namespace lfc
