// What a layout would come to, from what the compiler emits for a few layers of the model. These
// estimates only choose what is worth compiling whole: no user sees them.

#pragma once

#include "tools/lib/planner/Layouts.h"

#include <valarray>

namespace lfc::plan {

struct Estimate {
  /// Of a step, and of the fullest rank. To recompute saves none of `stateBytes`.
  double seconds = 0, bytes = 0, stateBytes = 0;
};

/// Whether it has weight gradients run as tasks of their own.
bool defersWeightGradients(const Parallelism &parallel);

/// Compiles an excerpt of the model as a pipeline whose stages are the embedding, one layer of each
/// kind, two adjacent layers, and the head. A real stage is the sum of its parts, less what a layer
/// saves by having a neighbour: collectives that overlap, and tensors that it need not send. The
/// real schedule is then played with those stages.
class Extrapolation {
public:
  /// Throws InputError if the compiler refuses the layout.
  Extrapolation(const Layout &layout, const Problem &problem);

  /// For a layout like the first, but for its schedule and chunks. It must defer alike.
  Estimate estimate(const Layout &layout);

  uint64_t effort = 0; ///< as `Sketch` has it

private:
  struct Stage {
    /// Those that add up from layer to layer.
    std::valarray<double> amounts;
    StageBytes bytes;
  };

  Sketch sketch(Layout layout, const std::vector<int64_t> &lasts, int64_t count);
  double pairedShare(const Layout &layout);
  Stage stageOf(const ScheduleSurvey::Stage &cut, bool isFirst, bool isLast) const;

  const Problem &problem;
  int64_t microBatches;
  /// The first of the two adjacent layers, if the model has two to spare.
  std::optional<int64_t> pair;
  std::set<int64_t> layers;
  /// By their last layer; the embedding's is -1, and the head's the count of layers.
  std::map<int64_t, Stage> stages;
  double messageBytes = 0;
};

} // namespace lfc::plan
