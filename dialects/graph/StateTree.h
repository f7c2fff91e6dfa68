#pragma once

#include "dialects/graph/Recurrence.h"

namespace lfc::graph {

/// Solves state = map x state + term for all steps at once. Neighbouring steps are folded into one,
/// the same is done to those, and each pair then starts from its result. So the work is linear in
/// the steps, and the matmuls are logarithmic in number. Backward, the maps are transposed.
///
/// All tensors are f32 matrices, [steps x lanes, rows, columns], where lanes never meet.
class StateTree {
public:
  StateTree(Tensor maps, int64_t lanes);

  /// The map of all steps together, for each lane.
  Tensor wholeMap() const { return whole; }

  /// The state that each step begins with. `start` takes the last state as it would be from zero,
  /// and returns the first one, or null for zero. The result is null if that is all there is.
  Tensor carry(Tensor terms, Direction direction,
               llvm::function_ref<Tensor(Tensor)> start = nullptr) const;

private:
  using Pair = std::array<Tensor, 2>;

  /// The even steps and the odd ones. A step of `filler` follows a last one that is even.
  Pair unzip(Tensor steps, llvm::function_ref<Tensor(llvm::ArrayRef<int64_t>)> filler) const;

  int64_t lanes;
  llvm::SmallVector<Pair> levels;
  Tensor whole;
};

} // namespace lfc::graph
