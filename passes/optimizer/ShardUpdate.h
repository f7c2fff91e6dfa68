#pragma once

#include "passes/optimizer/PackedWords.h"
#include "passes/optimizer/Storage.h"

namespace lfc::passes {

/// The scalars of a step that every optimizer needs.
struct Step {
  Step(graph::Tensor norm, graph::Tensor loss);

  graph::Tensor isFinite, clipScale, learningRate;
  graph::Tensor decay; ///< the run's weight decay, times the learning rate
  Dithers dithers;
};

/// One kernel's work on a rank's shard of a group. An optimizer sees f32, however the group is
/// stored. A step that is not finite writes back what it read.
class ShardUpdate {
public:
  ShardUpdate(const Storage &storage, graph::GroupOp group, const Step &step);

  graph::Tensor clippedGradients() const;
  /// Such as `exp_avg`, before the step.
  graph::Tensor state(llvm::StringRef name);
  /// Of a state that was read. A packed group needs each set, and writes them as it descends.
  void setState(llvm::StringRef name, graph::Tensor next);
  /// Decays the masters and takes `change` from them, both times the group's share of the learning
  /// rate, and writes them and their copies.
  void descend(graph::Tensor change);

private:
  graph::Tensor readShard(graph::StateOp state) const;
  graph::Tensor masters();

  const Storage &storage;
  graph::GroupOp group;
  const Step &step;
  graph::GraphBuilder &b;
  graph::Tensor oldMasters;
  llvm::StringMap<graph::Tensor> oldStates;
  /// Of a packed group: its words, and the sum of the fields that have been set.
  graph::Tensor oldWords, newWords;
};

} // namespace lfc::passes
