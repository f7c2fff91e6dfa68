#pragma once

#include "dialects/graph/Graph.h"

namespace lfc::passes {

/// A task's own block, and the bodies of its repeats.
llvm::SmallVector<mlir::Block *> blocksOf(mlir::Operation *task);

/// Erases the pure ops that nothing uses.
void eraseUnused(mlir::Block &block);

/// Moves each op that is used too early to just before its first user. Nothing else moves, so
/// values live no longer than they must.
void hoistDefinitions(mlir::Block &block);

/// The parameter that a `graph.weight` reads; null for any other value, or none.
graph::ParameterOp parameterBehind(mlir::Value value, const mlir::SymbolTable &symbols);

inline graph::SegmentAttr firstSegmentOf(graph::ParameterOp parameter) {
  return mlir::cast<graph::SegmentAttr>(parameter.getSegments()[0]);
}

/// Begins an error that the user can mend in the recipe. Any other is a fault of the compiler's.
mlir::InFlightDiagnostic refuseRecipe(mlir::MLIRContext *context);
bool isRefusal(const mlir::Diagnostic &diagnostic);

} // namespace lfc::passes
