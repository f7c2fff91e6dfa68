#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADVANCEWEIGHTGRADIENTS
#include "passes/Passes.h.inc"

namespace {

/// The matmul that makes a weight's gradient from the same output gradient as `gemm`, later.
MatmulOp weightGradientBeside(MatmulOp gemm, Operation *after) {
  for (Operation *user : gemm.getLhs().getUsers())
    if (auto other = dyn_cast<MatmulOp>(user);
        other && phaseOf(other) == Phase::WeightGradient && after->isBeforeInBlock(other))
      return other;
  return nullptr;
}

/// What `op` needs that comes after `place`, in order. Empty if it needs `place` itself.
std::optional<SmallVector<Operation *>> neededAfter(Operation *op, Operation *place) {
  llvm::SetVector<Operation *> needed;
  needed.insert(op);
  for (size_t next = 0; next < needed.size(); ++next)
    for (Value operand : needed[next]->getOperands())
      if (Operation *source = operand.getDefiningOp(); source && !source->isBeforeInBlock(place))
        needed.insert(source);
  if (needed.contains(place))
    return std::nullopt;
  SmallVector<Operation *> ops(needed.begin() + 1, needed.end());
  llvm::sort(ops, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  return ops;
}

struct AdvanceWeightGradients : impl::AdvanceWeightGradientsBase<AdvanceWeightGradients> {
  void runOnOperation() override {
    // All is found before anything moves, since to compare places after a move takes a recount.
    struct Move {
      Operation *gemm, *sum, *weightGradient;
      SmallVector<Operation *> needed;
    };
    SmallVector<Move> moves;
    for (auto sum : getOperation().getOps<CollectiveOp>()) {
      auto gemm = sum.getInput().getDefiningOp<MatmulOp>();
      if (!gemm || !sums(sum.getKind()) || phaseOf(gemm) != Phase::InputGradient)
        continue;
      if (MatmulOp other = weightGradientBeside(gemm, sum))
        if (auto needed = neededAfter(other, gemm))
          moves.push_back({gemm, sum, other, std::move(*needed)});
    }

    DenseSet<Operation *> moved;
    for (const Move &move : moves) {
      for (Operation *op : move.needed)
        if (moved.insert(op).second)
          op->moveBefore(move.gemm);
      move.weightGradient->moveAfter(move.sum);
    }
  }
};

} // namespace
} // namespace lfc::passes
