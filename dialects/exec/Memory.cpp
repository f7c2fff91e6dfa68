#include "dialects/exec/Exec.h"

#include "llvm/ADT/MapVector.h"

#include <numeric>

using namespace mlir;

namespace lfc::exec {

SmallVector<Lifetime> lifetimesOf(func::FuncOp task) {
  llvm::MapVector<Operation *, Lifetime> lifetimes;
  int64_t time = 0;
  for (Operation &op : task.getOps()) {
    if (!isCommand(&op))
      continue;
    for (Value operand : op.getOperands()) {
      auto view = operand.getDefiningOp<ViewOp>();
      if (auto alloc = (view ? view.getBase() : operand).getDefiningOp<AllocOp>()) {
        Lifetime fresh{alloc, alloc.getType().getNumElements(), time, time};
        lifetimes.try_emplace(alloc, fresh).first->second.last = time;
      }
    }
    ++time;
  }
  return llvm::to_vector(llvm::make_second_range(lifetimes));
}

MemoryUse memoryUseOf(ModuleOp module) {
  using Shares = decltype(MemoryUse::byKind);
  auto total = [](const Shares &shares) {
    return std::accumulate(shares.begin(), shares.end(), int64_t{0});
  };
  MemoryUse use;
  for (auto task : module.getOps<func::FuncOp>()) {
    SmallVector<Lifetime> lifetimes = lifetimesOf(task);
    SmallVector<Lifetime> byEnd = lifetimes;
    llvm::sort(byEnd, [](const Lifetime &a, const Lifetime &b) { return a.last < b.last; });
    Shares live = {};
    Lifetime *ending = byEnd.begin();
    for (Lifetime &starting : lifetimes) {
      for (; ending->last < starting.first; ++ending)
        live[static_cast<size_t>(ending->alloc.getKind())] -= ending->bytes;
      live[static_cast<size_t>(starting.alloc.getKind())] += starting.bytes;
      if (total(live) > total(use.byKind))
        use.byKind = live;
      use.arenaBytes = std::max(use.arenaBytes, *starting.alloc.getOffset() + starting.bytes);
    }
  }
  for (auto buffer : module.getOps<BufferOp>()) {
    use.byKind[static_cast<size_t>(buffer.getKind())] += buffer.getBytes();
    use.arenaBytes = std::max(use.arenaBytes, *buffer.getOffset() + buffer.getBytes());
  }
  use.byKind[static_cast<size_t>(graph::MemoryKind::Other)] += use.arenaBytes - total(use.byKind);
  return use;
}

} // namespace lfc::exec
