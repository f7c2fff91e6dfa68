// What an artifact says of a program's memory.

#pragma once

#include "dialects/exec/Exec.h"
#include "runtime/artifact/Artifact_generated.h"

namespace lfc::codegen {

/// Adds the sizes, the rings, the peak and the entries' held bytes to `record`, which has its tasks
/// and entries already. `commandNumbers` has each command's place in its task there.
void writeMemory(const exec::Program &program, const mlir::SymbolTable &symbols,
                 const llvm::DenseMap<mlir::Operation *, uint32_t> &commandNumbers,
                 llvm::function_ref<uint32_t(mlir::Location)> locationNumber,
                 schema::ProgramT &record);

} // namespace lfc::codegen
