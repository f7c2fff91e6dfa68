#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;

namespace lfc::passes {

#define GEN_PASS_DEF_OVERLAPCOLLECTIVES
#include "passes/Passes.h.inc"

namespace {

/// Commands that have been put off, in their first order: waits, and kernels that need one.
class Backlog {
public:
  bool holdsUp(Operation *command) const {
    SmallVector<exec::Access> accesses = exec::accessesOf(command);
    return llvm::any_of(held, [&](const Held &each) { return conflict(each.accesses, accesses); });
  }

  void add(Operation *command) { held.push_back({command, exec::accessesOf(command)}); }

  /// Puts before `place` what `isDue` picks, all that those need, and the kernels then set free.
  void release(Block &block, Block::iterator place,
               function_ref<bool(Operation *, ArrayRef<exec::Access>)> isDue) {
    SmallVector<bool> goes(held.size());
    SmallVector<exec::Access> going, staying;
    for (auto [each, due] : llvm::reverse(llvm::zip_equal(held, goes))) {
      due = isDue(each.command, each.accesses) || conflict(each.accesses, going);
      if (due)
        going.append(each.accesses);
    }
    SmallVector<Held> left;
    for (auto [each, due] : llvm::zip_equal(held, goes)) {
      if (due || (!isa<exec::WaitOp>(each.command) && !conflict(each.accesses, staying))) {
        each.command->moveBefore(&block, place);
        continue;
      }
      staying.append(each.accesses);
      left.push_back(std::move(each));
    }
    held = std::move(left);
  }

  static bool conflict(ArrayRef<exec::Access> first, ArrayRef<exec::Access> second) {
    return llvm::any_of(first, [&](const exec::Access &a) {
      return llvm::any_of(second, [&](const exec::Access &b) { return a.conflictsWith(b); });
    });
  }

private:
  struct Held {
    Operation *command;
    SmallVector<exec::Access> accesses;
  };
  SmallVector<Held> held;
};

struct OverlapCollectives : impl::OverlapCollectivesBase<OverlapCollectives> {
  void runOnOperation() override {
    for (Block *block : blocksOf(getOperation()))
      overlap(*block);
  }

  static void overlap(Block &block) {
    if (block.getOps<exec::StartOp>().empty())
      return;
    Backlog backlog;
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(block))) {
      if (!exec::isCommand(op))
        continue;
      if (isa<exec::WaitOp>(op) || (isa<exec::LaunchOp>(op) && backlog.holdsUp(op))) {
        backlog.add(op);
        continue;
      }
      SmallVector<exec::Access> own = exec::accessesOf(op);
      backlog.release(block, op->getIterator(), [&](Operation *, ArrayRef<exec::Access> accesses) {
        return Backlog::conflict(accesses, own);
      });
      // Experts' rows are soon needed anyway, and to wait for them early would hold matmuls up.
      if (auto start = dyn_cast<exec::StartOp>(op); start && !start.getRoutes())
        backlog.release(block, std::next(op->getIterator()),
                        [&](Operation *command, ArrayRef<exec::Access>) {
                          auto wait = dyn_cast<exec::WaitOp>(command);
                          return wait && wait.getStart().getChannel() == start.getChannel();
                        });
    }
    backlog.release(block, block.without_terminator().end(), [](auto...) { return true; });
  }
};

} // namespace
} // namespace lfc::passes
