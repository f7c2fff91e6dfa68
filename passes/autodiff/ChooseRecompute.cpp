#include "dialects/graph/Fusion.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_CHOOSERECOMPUTE
#include "passes/Passes.h.inc"

namespace {

constexpr std::array<StringLiteral, 3> modeNames = {"none", "selective", "full"};

/// Whether a value lives on anyway: the next layer starts from it, or the loss head, whose forward
/// and backward pass run together, reads it.
bool outlivesItsLayer(Operation *op) {
  SmallVector<Operation *> users(op->getUsers());
  while (!users.empty()) {
    Operation *user = users.pop_back_val();
    if (phaseOf(user) != Phase::Forward)
      continue;
    if (isa<LossHeadOp>(user) || layerOf(user) != layerOf(op))
      return true;
    if (isFree(user))
      llvm::append_range(users, user->getUsers());
  }
  return false;
}

struct ChooseRecompute : impl::ChooseRecomputeBase<ChooseRecompute> {
  using Base::Base;

  void runOnOperation() override {
    SmallVector<std::string> names(layers.begin(), layers.end());
    names.push_back(mode);
    SmallVector<Checkpointing> modes;
    for (const std::string &name : names) {
      const auto *found = llvm::find(modeNames, name);
      if (found == modeNames.end()) {
        getOperation().emitError() << "mode is " << name << ", but must be none, selective or full";
        return signalPassFailure();
      }
      modes.push_back(static_cast<Checkpointing>(found - modeNames.begin()));
    }
    auto modeOf = [&](Operation *op) {
      return modes[std::min<size_t>(layerOf(op).value_or(INT32_MAX), modes.size() - 1)];
    };

    Block &block = getOperation().front();
    SmallVector<Operation *> backward;
    DenseMap<Operation *, size_t> dropped; // to their place in the forward pass
    for (auto [place, op] : llvm::enumerate(block.without_terminator())) {
      auto policy = dyn_cast<RecomputeOpInterface>(op);
      if (phaseOf(&op) != Phase::Forward) {
        backward.push_back(&op);
      } else if (!policy && op.getNumResults() > 0) {
        std::ignore = reportMissing<RecomputeOpInterface>(&op);
        return signalPassFailure();
      } else if (policy &&
                 (isFree(&op) || !(policy.isSaved(modeOf(&op)) || outlivesItsLayer(&op)))) {
        dropped[&op] = place;
      }
    }

    // Each dropped op is repeated once, just before the first backward op that needs it.
    IRMapping repeated;
    DenseSet<Operation *> seen;
    for (Operation *user : backward) {
      SmallVector<Operation *> needed = {user};
      for (size_t next = 0; next < needed.size(); ++next)
        for (Value operand : needed[next]->getOperands())
          if (Operation *op = operand.getDefiningOp();
              dropped.contains(op) && seen.insert(op).second)
            needed.push_back(op);
      needed.erase(needed.begin());
      llvm::sort(needed, [&](Operation *a, Operation *b) { return dropped.at(a) < dropped.at(b); });

      OpBuilder builder(user);
      for (Operation *op : needed)
        setPhase(builder.clone(*op, repeated), Phase::Recompute);
      for (OpOperand &operand : user->getOpOperands())
        operand.set(repeated.lookupOrDefault(operand.get()));
    }
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
