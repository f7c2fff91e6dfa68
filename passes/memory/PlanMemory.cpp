#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_PLANMEMORY
#include "passes/Passes.h.inc"

namespace {

int64_t aligned(int64_t bytes) { return llvm::alignTo(bytes, exec::arenaAlignment); }

/// The smallest gap among `neighbours`, as (start, end), that holds `bytes`; or else their end.
int64_t bestFit(MutableArrayRef<std::pair<int64_t, int64_t>> neighbours, int64_t base,
                int64_t bytes) {
  llvm::sort(neighbours);
  std::optional<int64_t> best;
  int64_t bestGap = 0, free = base;
  for (auto [start, end] : neighbours) {
    if (int64_t gap = start - free; gap >= bytes && (!best || gap < bestGap)) {
      best = free;
      bestGap = gap;
    }
    free = std::max(free, end);
  }
  return best.value_or(free);
}

void planTask(func::FuncOp task, int64_t base) {
  SmallVector<exec::Lifetime> lifetimes = exec::lifetimesOf(task);
  llvm::sort(lifetimes, [](const exec::Lifetime &a, const exec::Lifetime &b) {
    return a.bytes != b.bytes ? a.bytes > b.bytes : a.alloc->isBeforeInBlock(b.alloc);
  });
  SmallVector<std::pair<int64_t, int64_t>> ranges, neighbours;
  for (exec::Lifetime &lifetime : lifetimes) {
    neighbours.clear();
    for (auto [range, other] : llvm::zip(ranges, lifetimes))
      if (other.overlaps(lifetime))
        neighbours.push_back(range);
    int64_t offset = bestFit(neighbours, base, aligned(lifetime.bytes));
    ranges.emplace_back(offset, offset + aligned(lifetime.bytes));
    lifetime.alloc.setOffset(offset);
  }
}

struct PlanMemory : impl::PlanMemoryBase<PlanMemory> {
  void runOnOperation() override {
    int64_t end = 0;
    for (bool inputs : {true, false})
      for (auto buffer : getOperation().getOps<exec::BufferOp>())
        if (buffer.getInput().has_value() == inputs) {
          buffer.setOffset(end);
          end += aligned(buffer.getBytes());
        }
    for (auto task : getOperation().getOps<func::FuncOp>())
      planTask(task, end);
  }
};

} // namespace
} // namespace lfc::passes
