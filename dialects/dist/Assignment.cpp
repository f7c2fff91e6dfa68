#include "dialects/dist/Assignment.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::dist {

Assignment::Assignment(const ShardingRule &rule, const Mesh &mesh) : rule(rule), mesh(mesh) {
  for (const ShardingRule::Factor &factor : rule.factors) {
    axes.push_back(factor.fixed.value_or(Axes()));
    isFinal.push_back(factor.fixed.has_value());
  }
}

void Assignment::carry(const Axes &unreduced) { carried = unreduced; }

void Assignment::offer(const TensorMapping &use, const Sharding &sharding, bool finally) {
  auto isFree = [&](int64_t axis) {
    return !llvm::is_contained(carried, axis) &&
           llvm::none_of(axes, [&](const Axes &taken) { return llvm::is_contained(taken, axis); });
  };
  for (auto [factors, all] : llvm::zip_equal(use.dimensions, sharding.dimensions)) {
    ArrayRef<int64_t> offered = all;
    for (unsigned factor : factors) {
      Axes &own = axes[factor];
      int64_t size = rule.factors[factor].size;
      if (offered.take_front(own.size()) != ArrayRef(own))
        break;
      for (offered = offered.drop_front(own.size());
           !offered.empty() && !isFinal[factor] && isFree(offered.front()) &&
           size % (mesh.sizeOf(own) * mesh.sizeOf(offered.front())) == 0;
           offered = offered.drop_front())
        own.push_back(offered.front());
      if (mesh.sizeOf(own) != size)
        break;
    }
    for (unsigned factor : factors)
      isFinal[factor] |= finally;
  }
  dropInnerCuts();
}

/// An offer through one tensor may cut a factor that is an inner one in another.
void Assignment::dropInnerCuts() {
  for (bool dropped = true; std::exchange(dropped, false);)
    for (const TensorMapping &use : llvm::concat<const TensorMapping>(rule.operands, rule.results))
      for (const auto &factors : use.dimensions)
        for (auto [outer, inner] : llvm::zip(factors, llvm::drop_begin(factors, !factors.empty())))
          if (!axes[inner].empty() && mesh.sizeOf(axes[outer]) != rule.factors[outer].size) {
            axes[inner].clear();
            dropped = true;
          }
}

Sharding Assignment::dimensionsOf(const TensorMapping &use) const {
  Sharding sharding;
  for (const auto &factors : use.dimensions) {
    Axes &all = sharding.dimensions.emplace_back();
    for (unsigned factor : factors)
      llvm::append_range(all, axes[factor]);
  }
  return sharding;
}

Sharding Assignment::operand(unsigned number) const {
  Sharding sharding = dimensionsOf(rule.operands[number]);
  if (!rule.operands[number].isCoefficient)
    sharding.unreduced = rule.operands[number].isAddend ? result(0).unreduced : carried;
  return sharding;
}

Sharding Assignment::result(unsigned number) const {
  Sharding sharding = dimensionsOf(rule.results[number]);
  sharding.unreduced = carried;
  if (!rule.results[number].isFinished)
    for (const Axes &taken : axes)
      sharding.unreduced = unionOf(sharding.unreduced, without(taken, sharding.cutting()));
  return sharding;
}

} // namespace lfc::dist
