// What commands cost, for rates and utilisation.

#pragma once

#include "dialects/exec/Exec.h"

namespace lfc::codegen {

/// The arithmetic of a matmul or an attention, with experts evenly loaded; else 0. The first round
/// of experts counts the rows of all.
double flopsOf(mlir::Operation *command);

/// Whether the model itself asks for that: it is neither recomputation nor the optimizer's.
bool servesModel(mlir::Operation *command);

/// The share of the rows that are reserved for a task's experts which an even load fills.
double filledShareOf(mlir::func::FuncOp task);

/// What a kernel that is no matmul or attention must read and write, each element once; else 0.
/// One that is limited to a count of rows does `filledShare` of them.
uint64_t bytesMovedBy(mlir::Operation *command, const mlir::SymbolTable &symbols,
                      double filledShare);

/// The same for a command's replacement, which keeps what passes between its parts on the chip.
uint64_t bytesMovedByReplacement(mlir::Operation *command, const mlir::SymbolTable &symbols,
                                 double filledShare);

} // namespace lfc::codegen
