#pragma once

#include "dialects/exec/Exec.h"
#include "tools/lib/compiler/Compiler.h"

namespace lfc {

/// What a rank needs.
struct Footprint {
  exec::MemoryUse arena;
  /// On the same device: communicators, or on a CPU what is offloaded.
  uint64_t communicatorBytes = 0, offloadedBytes = 0;

  uint64_t total() const { return arena.arenaBytes + communicatorBytes + offloadedBytes; }
};

/// For each pipeline rank.
std::vector<Footprint> footprintsOf(mlir::ModuleOp module, const codegen::Target &target);

/// Throws the InputError that says what exceeds `memoryLimit`, and the ways out.
[[noreturn]] void refuseFootprint(const Footprint &footprint, const CompileOptions &options,
                                  double expertReserve);

} // namespace lfc
