#pragma once

#include "dialects/graph/Graph.h"
#include "passes/schedule/Schedule.h"

namespace lfc::passes {

/// Where the ops of a micro-batch's graph belong, along the model and among the three parts.
///
/// An op is *anchored* if it follows from a weight and is not free, unless it is outside the layers
/// and follows from weights alone. Any other op is cheap, and is repeated in each task that
/// needs it.
class Anchors {
public:
  struct Anchor {
    /// 0 before the layers, 1 + n for layer n, and one more after them.
    int64_t depth = 0;
    Part part = Part::Forward;
  };

  Anchors(mlir::Block &block, int64_t layers);

  /// Null for an op that is not anchored.
  const Anchor *find(mlir::Operation *op) const {
    auto found = anchors.find(op);
    return found == anchors.end() ? nullptr : &found->second;
  }

  /// The work at each depth, in FLOPs.
  const std::vector<double> &costs() const { return depthCosts; }

private:
  llvm::DenseMap<mlir::Operation *, Anchor> anchors;
  std::vector<double> depthCosts;
};

/// The layers of each stage, such that the slowest is as fast as can be, and then the rest as even.
/// `costs` are by depth. Where it is all one, later stages get more: they hold fewer micro-batches.
std::vector<int64_t> balanceStages(llvm::ArrayRef<double> costs, int64_t stages);

} // namespace lfc::passes
