#pragma once

#include "dialects/graph/Graph.h"

#include "dialects/exec/ExecDialect.h.inc"
#define GET_OP_CLASSES
#include "dialects/exec/ExecOps.h.inc"

namespace lfc::exec {

/// Buffers and allocations begin at multiples of this many bytes, as GPU libraries like best.
constexpr int64_t arenaAlignment = 256;

/// The elements from a view's first to just past its last.
int64_t spanOf(mlir::MemRefType view);

bool isCommand(mlir::Operation *op);

/// An allocation, and the first and last of its task's commands that use it.
struct Lifetime {
  AllocOp alloc;
  int64_t bytes = 0;
  int64_t first = 0;
  int64_t last = 0;

  bool overlaps(const Lifetime &other) const { return first <= other.last && other.first <= last; }
};

/// The allocations that `task` uses, in the order of their first use.
llvm::SmallVector<Lifetime> lifetimesOf(mlir::func::FuncOp task);

/// What a planned module's arena holds when it is fullest.
struct MemoryUse {
  int64_t arenaBytes = 0;
  /// By `graph::MemoryKind`. Gaps count as `Other`, so these add up to the arena.
  std::array<int64_t, graph::getMaxEnumValForMemoryKind() + 1> byKind = {};
};

MemoryUse memoryUseOf(mlir::ModuleOp module);

} // namespace lfc::exec
