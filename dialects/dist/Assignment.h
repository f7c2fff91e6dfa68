#pragma once

#include "dialects/dist/Mesh.h"

namespace lfc::dist {

/// Axes for the factors of a rule.
class Assignment {
public:
  Assignment(const graph::ShardingRule &rule, const Mesh &mesh);

  /// Gives the factors of one tensor what they can still have of `sharding`'s axes: those that are
  /// free, that divide them, and that extend what they have. With `finally`, they get no more.
  void offer(const graph::TensorMapping &use, const Sharding &sharding, bool finally = false);
  /// Lets sums over these axes pass through a linear op. It must precede any offer.
  void carry(const Axes &unreduced);

  Sharding operand(unsigned number) const;
  Sharding result(unsigned number) const;

private:
  Sharding dimensionsOf(const graph::TensorMapping &use) const;
  void dropInnerCuts();

  const graph::ShardingRule &rule;
  const Mesh &mesh;
  llvm::SmallVector<Axes> axes;
  llvm::SmallVector<bool> isFinal;
  Axes carried;
};

} // namespace lfc::dist
