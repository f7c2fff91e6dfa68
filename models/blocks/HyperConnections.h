#pragma once

#include "models/blocks/LayerStack.h"

namespace lfc::models {

/// Manifold-constrained hyper-connections (mHC). The residual stream is several: [batch, sequence,
/// streams, hidden]. A block reads a weighted sum of them, and adds its result to each, while a
/// doubly stochastic matrix mixes them. All those weights are functions of the token's streams.
class HyperConnections {
public:
  explicit HyperConnections(const LayerStack &stack);

  /// Each stream starts as a copy of `x`.
  Tensor spread(Tensor x) const;
  Connection connect(const std::string &name, Tensor streams) const;
  /// One last weighted sum. Its parameters' names begin with `prefix`.
  Tensor collapse(const std::string &prefix, Tensor streams) const;

private:
  /// For each of the `sizes`, [batch, sequence, size].
  llvm::SmallVector<Tensor, 3> logitsOf(const std::string &prefix, Tensor streams,
                                        llvm::ArrayRef<int64_t> sizes) const;
  Tensor read(Tensor streams, Tensor logits) const;
  Tensor sinkhorn(Tensor logits) const;

  const LayerStack &stack;
  int64_t count, iterations;
  double epsilon;
};

} // namespace lfc::models
