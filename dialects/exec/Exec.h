#pragma once

#include "dialects/dist/Dist.h"

#include "dialects/exec/ExecDialect.h.inc"
#include "dialects/exec/ExecEnums.h.inc"
#define GET_OP_CLASSES
#include "dialects/exec/ExecOps.h.inc"

namespace lfc::exec {

/// Buffers and allocations begin at multiples of this many bytes, as GPU libraries like best.
constexpr int64_t arenaAlignment = 256;

/// Offsets from here on stand for host memory.
constexpr int64_t hostBase = int64_t{1} << 56;

/// The elements from a view's first to just past its last.
int64_t spanOf(mlir::MemRefType view);

bool isCommand(mlir::Operation *op);
/// In order, with those of a repeat after it, and without those that a replaceable holds.
llvm::SmallVector<mlir::Operation *> commandsOf(mlir::func::FuncOp task);

/// A view or a workspace that a command reads or writes.
struct Access {
  mlir::Value base;           ///< an allocation or a buffer's address
  int64_t begin = 0, end = 0; ///< in bytes from there
  bool writes = false;

  bool conflictsWith(const Access &other) const {
    return base == other.base && begin < other.end && other.begin < end && (writes || other.writes);
  }
};

Access accessTo(mlir::Value operand, bool writes);

/// A collective or a copy uses its memory until it is done, so a wait has the accesses of its
/// start. A repeat and a replaceable have those of their commands too.
llvm::SmallVector<Access> accessesOf(mlir::Operation *command);

/// Whether tensor-core kernels stand in for a matmul, an attention or a replaceable: always, or
/// only where the runtime finds them faster.
enum class Replacement { None, Candidate, Preferred };
Replacement replacementOf(mlir::Operation *command);
void setReplacement(mlir::Operation *command, Replacement replacement);

/// On a module whose replacements must give the same bits in every run.
constexpr llvm::StringLiteral deterministicKey = "exec.deterministic";

/// The last matmul, or else the first command.
mlir::Operation *mainCommandOf(llvm::ArrayRef<mlir::Operation *> commands);
/// Moves the commands, in order, into a replaceable at the place of the last. It takes its
/// location, layer, phase and extent from the main one.
ReplaceableOp wrapCommands(llvm::ArrayRef<mlir::Operation *> commands, llvm::StringRef kind,
                           mlir::Attribute settings = {});
void unwrapCommands(ReplaceableOp wrapper);
/// What a replaceable holds; or any other command itself.
llvm::SmallVector<mlir::Operation *> partsOf(mlir::Operation *command);

/// Whether one of its commands writes the view, and nothing outside reads that. A replacement need
/// not write it. Later passes keep this true.
bool isInternal(ReplaceableOp wrapper, mlir::Value view);

/// The buffer from which kernels read the extent.
std::string extentInputName(graph::ExtentAttr extent);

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

/// An allocation's own kind; or `Communication`, if a collective uses it and the backward pass does
/// not keep it.
graph::MemoryKind kindOf(AllocOp alloc);

/// What belongs to one pipeline rank, in the module's order. Inputs, outputs and constants belong
/// to all, and anything else that no entry reaches to the first.
struct Program {
  llvm::SmallVector<EntryOp> entries;
  llvm::SmallVector<mlir::func::FuncOp> tasks;
  llvm::SmallVector<TransferOp> transfers;
  llvm::SmallVector<BufferOp> buffers;
  /// The names of the tasks of `train` and `evaluate`.
  llvm::DenseSet<mlir::StringAttr> training;

  /// If not, the task's temporaries may lie where buffers of the kind `cache` do.
  bool keepsCaches(mlir::func::FuncOp task) const {
    return !training.contains(task.getSymNameAttr());
  }
};

llvm::SmallVector<Program, 1> programsOf(mlir::ModuleOp module);

/// The entry point `name` of a pipeline rank, which is declared at its first use.
EntryOp entryOf(mlir::ModuleOp module, llvm::StringRef name, int64_t rank);
void appendStep(EntryOp entry, Action action, mlir::Operation *subject, int64_t microBatch = 0);

/// Sentences for the user on what is slower, or saves less, than the recipe suggests. Each is kept
/// once.
void noteFallback(mlir::ModuleOp module, const llvm::Twine &sentence);
llvm::SmallVector<llvm::StringRef> fallbacksOf(mlir::ModuleOp module);

/// What a planned program's arena holds when it is fullest.
struct MemoryUse {
  int64_t arenaBytes = 0, hostBytes = 0;
  /// By `graph::MemoryKind`. Gaps count as `Other`, so these add up to the arena.
  std::array<int64_t, graph::getMaxEnumValForMemoryKind() + 1> byKind = {};
  /// The task with the most temporaries, the place of that command in it, and those temporaries.
  mlir::func::FuncOp peakTask;
  int64_t peakCommand = 0;
  llvm::SmallVector<Lifetime, 0> alive;
};

MemoryUse memoryUseOf(const Program &program);

/// For each of a task's commands, the bytes of the arena's allocations that are alive.
std::vector<int64_t> liveBytesOf(llvm::ArrayRef<Lifetime> lifetimes, size_t commands);

/// A rank has a communicator for each channel and one for host messages, or none if it never
/// communicates. For each, the peers that it sends to directly, where that is all of them; else 0.
llvm::SmallVector<int64_t> communicatorPeers(const Program &program);

} // namespace lfc::exec
