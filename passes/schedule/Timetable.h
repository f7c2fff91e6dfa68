#pragma once

#include "dialects/exec/Exec.h"
#include "passes/schedule/Schedule.h"

#include <map>

namespace lfc::passes {

/// Puts transfers between a schedule's turns, and finds how many micro-batches a state must hold.
///
/// Both ends start a transfer at the moment, in the schedule's own time, when its value is made.
/// Any wait comes after that moment, so all ranks follow one order, and none can deadlock. The
/// receiver's start precedes the turn that it is then in, and the sender's wait follows its next.
class Timetable {
public:
  explicit Timetable(const Schedule &schedule);

  /// A state on one rank, which holds a value for each micro-batch.
  struct Holder {
    graph::StateOp state;
    llvm::SmallVector<Piece, 2> readers;
  };
  struct Copy : Holder {
    exec::TransferOp transfer;
  };

  /// Times a value that `maker` writes to `home`, and that goes from there to other ranks.
  /// It sets the `copies` of all these states.
  void add(Piece maker, const Holder &home, llvm::ArrayRef<Copy> copies);

  /// Appends each rank's steps to its entry. A piece that has no task is left out.
  void write(mlir::ModuleOp module, llvm::StringRef entry,
             const std::map<Piece, mlir::func::FuncOp> &tasks);

private:
  struct Event {
    exec::TransferOp transfer;
    int64_t microBatch;
    int64_t moment; ///< at which the value is made
  };
  /// What a rank does before one of its turns, or after the last.
  struct Gap {
    llvm::SmallVector<Event, 0> starts, waits;

    /// Transfers that share a channel must start in the same order at both ends.
    void start(const Event &event) {
      starts.insert(std::ranges::upper_bound(starts, event.moment, {}, &Event::moment), event);
    }
  };

  const Schedule &schedule;
  std::map<Piece, std::vector<int64_t>> turnsOf; ///< their places in the rank's order
  std::vector<std::vector<Gap>> gaps;
};

} // namespace lfc::passes
