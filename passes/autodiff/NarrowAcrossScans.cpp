#include "dialects/graph/Fusion.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_NARROWACROSSSCANS
#include "passes/Passes.h.inc"

namespace {

constexpr auto isScanGradient = llvm::IsaPred<ScanGradOp, DeltaRuleGradOp>;

/// The ops after `scan`, up to the next one's.
SmallVector<Operation *> opsFollowing(Operation *scan) {
  SmallVector<Operation *> ops;
  for (Operation *op = scan->getNextNode(); op && !isScanGradient(op); op = op->getNextNode())
    ops.push_back(op);
  return ops;
}

/// Rounded values and sums are cheap to keep.
bool isWorthRepeating(Operation *op) {
  return phaseOf(op) == Phase::Recompute && !isLibraryCall(op) && !isa<ReduceOp>(op) &&
         !elementOf(op->getResult(0)).isBF16();
}

void narrowAcross(Operation *scan) {
  auto sourceBefore = [&](Value value) {
    Operation *op = value.getDefiningOp();
    return op && layerOf(op) == layerOf(scan) && op->isBeforeInBlock(scan) ? op : nullptr;
  };
  // All is decided before anything moves: each change to a block makes MLIR number its ops anew.
  SmallVector<Operation *> roundings;
  SmallVector<std::pair<Operation *, SmallVector<Operation *>>> repeats;
  DenseSet<Operation *> seen;
  for (Operation *user : opsFollowing(scan)) {
    if (isa<arith::TruncFOp>(user) && user->getOperand(0).hasOneUse() &&
        sourceBefore(user->getOperand(0))) {
      roundings.push_back(user);
      continue;
    }
    SmallVector<Operation *> needed = {user};
    for (size_t next = 0; next < needed.size(); ++next)
      for (Value operand : needed[next]->getOperands())
        if (Operation *op = sourceBefore(operand);
            op && isWorthRepeating(op) && seen.insert(op).second)
          needed.push_back(op);
    needed.erase(needed.begin());
    llvm::sort(needed, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
    repeats.emplace_back(user, std::move(needed));
  }

  for (Operation *rounding : roundings)
    rounding->moveAfter(rounding->getOperand(0).getDefiningOp());
  IRMapping repeated;
  for (auto &[user, needed] : repeats) {
    OpBuilder builder(user);
    for (Operation *op : needed)
      builder.clone(*op, repeated);
    for (OpOperand &operand : user->getOpOperands())
      operand.set(repeated.lookupOrDefault(operand.get()));
  }
}

struct NarrowAcrossScans : impl::NarrowAcrossScansBase<NarrowAcrossScans> {
  void runOnOperation() override {
    Block &block = getOperation().front();
    auto scans = llvm::filter_to_vector(llvm::make_pointer_range(block), [](Operation *op) {
      return isScanGradient(op) && elementOf(op->getOperand(0)).isBF16();
    });
    if (scans.empty())
      return markAllAnalysesPreserved();
    llvm::for_each(scans, narrowAcross);
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
