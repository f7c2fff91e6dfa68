// The two skeletons of a fusion's kernel. A target says only who does which part of the work.

#pragma once

#include "codegen/fusion/ElementEmitter.h"

namespace lfc::codegen {

/// How many runs of `elements`, from the domain's start, cover what the kernel must compute.
mlir::Value neededRuns(ElementEmitter &emitter, int64_t elements);

/// Computes and stores the `number`th vector of a fusion that has no row reduction or strip sum.
void emitElements(ElementEmitter &emitter, mlir::Value number);

/// The workers that share a row: each takes every `size`th vector of it. On a CPU there is one.
struct Team {
  int64_t size = 1;
  mlir::Value member;
  /// Whether to unroll the sweeps, so that a row stays in registers from one stage to the next.
  bool unrolled = false;
  /// Replaces each member's scalars by their reduction over the team.
  std::function<void(llvm::MutableArrayRef<mlir::Value>, llvm::ArrayRef<graph::ReduceKind>)> reduce;
  /// In a sweep that is a loop, a member has up to so many vectors of a tensor on their way.
  int64_t turnsInFlight = 1;
};

/// Runs the strips that `forEachStrip` passes to its argument.
void emitStrips(ElementEmitter &emitter, const Team &team,
                llvm::function_ref<void(llvm::function_ref<void(mlir::Value)>)> forEachStrip);

} // namespace lfc::codegen
