#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_PLANMEMORY
#include "passes/Passes.h.inc"

namespace {

int64_t aligned(int64_t bytes) { return llvm::alignTo(bytes, exec::arenaAlignment); }

/// An allocation that has its bytes.
struct Placed {
  int64_t start, end;
  exec::Lifetime lifetime;
};

/// The smallest gap that holds an allocation, between those that live beside it; or else their end.
/// `placed` is in order of start.
int64_t bestFit(ArrayRef<Placed> placed, int64_t base, const exec::Lifetime &lifetime) {
  std::optional<int64_t> best;
  int64_t bytes = aligned(lifetime.bytes), bestGap = 0, free = base;
  for (const Placed &other : placed) {
    if (!other.lifetime.overlaps(lifetime))
      continue;
    if (int64_t gap = other.start - free; gap >= bytes && (!best || gap < bestGap)) {
      best = free;
      bestGap = gap;
    }
    free = std::max(free, other.end);
  }
  return best.value_or(free);
}

/// Places the allocations of the memory that `base` lies in.
void planTask(func::FuncOp task, int64_t base) {
  bool onHost = base >= exec::hostBase;
  if (onHost && task.getOps<exec::CopyOp>().empty())
    return;
  SmallVector<exec::Lifetime> lifetimes = exec::lifetimesOf(task);
  llvm::erase_if(lifetimes, [&](exec::Lifetime &each) { return each.alloc.getHost() != onHost; });
  DenseMap<Operation *, size_t> places;
  task.walk([&](exec::AllocOp alloc) { places.try_emplace(alloc, places.size()); });
  llvm::sort(lifetimes, [&](const exec::Lifetime &a, const exec::Lifetime &b) {
    return a.bytes != b.bytes ? a.bytes > b.bytes : places.at(a.alloc) < places.at(b.alloc);
  });
  std::vector<Placed> placed;
  for (exec::Lifetime &lifetime : lifetimes) {
    int64_t offset = bestFit(placed, base, lifetime);
    placed.insert(std::ranges::upper_bound(placed, offset, {}, &Placed::start),
                  {offset, offset + aligned(lifetime.bytes), lifetime});
    lifetime.alloc.setOffset(offset);
  }
}

struct PlanMemory : impl::PlanMemoryBase<PlanMemory> {
  void runOnOperation() override {
    SmallVector<exec::Program, 1> programs = exec::programsOf(getOperation());
    plan(programs, /*onHost=*/false);
    plan(programs, /*onHost=*/true);
  }

  static void plan(ArrayRef<exec::Program> programs, bool onHost) {
    llvm::MapVector<exec::BufferOp, SmallVector<size_t, 1>> ranksOf;
    for (auto [rank, program] : llvm::enumerate(programs))
      for (exec::BufferOp buffer : program.buffers)
        if (buffer.getHost() == onHost)
          ranksOf[buffer].push_back(rank);
    // A buffer has one offset on all its ranks, so those that more ranks share go first.
    auto buffers = ranksOf.takeVector();
    auto order = [](auto &entry) {
      exec::BufferOp buffer = entry.first;
      return std::tuple(!buffer.getInput(), buffer.getKind() == MemoryKind::Cache,
                        buffer.getKind() == MemoryKind::Activations, -std::ssize(entry.second));
    };
    llvm::sort(buffers, [&](auto &a, auto &b) {
      return order(a) != order(b) ? order(a) < order(b) : a.first->isBeforeInBlock(b.first);
    });

    // Caches come last, so that tasks that do not keep them begin where they do.
    SmallVector<int64_t> ends(programs.size(), onHost ? exec::hostBase : 0), beforeCaches = ends;
    for (auto &[buffer, ranks] : buffers) {
      int64_t offset = 0;
      for (size_t rank : ranks)
        offset = std::max(offset, ends[rank]);
      buffer.setOffset(offset);
      for (size_t rank : ranks) {
        ends[rank] = offset + aligned(buffer.getTotalBytes());
        if (buffer.getKind() != MemoryKind::Cache)
          beforeCaches[rank] = ends[rank];
      }
    }
    for (auto [rank, program] : llvm::enumerate(programs))
      for (func::FuncOp task : program.tasks)
        planTask(task, program.keepsCaches(task) ? ends[rank] : beforeCaches[rank]);
  }
};

} // namespace
} // namespace lfc::passes
