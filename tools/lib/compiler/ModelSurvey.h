// What the compiler tells the planner of a model and of its pipeline schedules, without compiling.

#pragma once

#include "runtime/options/Parallelism.h"

#include <array>
#include <functional>

namespace mlir {
class ModuleOp;
} // namespace mlir

namespace lfc {

/// A stage has three parts: the forward pass, the input's gradient, and the weights' gradients.
/// What one hands to a later one for a micro-batch is counted at [maker + last reader - 1].
using ByHandover = std::array<double, 3>;

/// The table that the compiler would follow, and the stages that it would cut.
struct ScheduleSurvey {
  struct Stage {
    int64_t rank = 0, firstLayer = 0, layers = 0;
    /// The most micro-batches that it holds at once.
    ByHandover inFlight = {};
  };
  struct Work {
    int64_t stage = 0, microBatch = 0, firstPart = 0, lastPart = 0;
  };
  std::vector<Stage> stages;
  /// Of all ranks, each after those that it waits for. A turn is one work, or a pair.
  std::vector<std::vector<Work>> turns;
};

struct ModelSurvey {
  int64_t layers = 0, experts = 0;
  /// For each layer, the last one with as many FLOPs and trained parameters, which stands for it.
  std::vector<int64_t> representatives;

  /// Why a layout cannot work with a micro-batch size; empty if it can.
  std::function<std::string(const Parallelism &, int64_t)> findConflict;
  /// For a count of micro-batches.
  std::function<ScheduleSurvey(const Parallelism &, int64_t)> scheduleOf;
};

/// From the graph of one sequence, before it is partitioned.
ModelSurvey surveyModel(mlir::ModuleOp model);

} // namespace lfc
