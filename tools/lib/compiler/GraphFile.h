// The recipe's `graph`: a model that a user wrote or edited. Its shapes and its objective are
// fixed, so the recipe must agree with it.

#pragma once

#include "tools/lib/compiler/Compiler.h"

#include "mlir/IR/BuiltinOps.h"

namespace lfc {

/// Verified, or null after a diagnostic. Each op's location gains its line in the file.
mlir::OwningOpRef<mlir::ModuleOp> parseGraph(const GraphFile &file, mlir::MLIRContext *context);
/// Takes those lines away again, so that ops of one name have one location.
void forgetLines(mlir::ModuleOp module);
/// FILE:LINE:COLUMN if the location has that.
std::string placeOf(mlir::Location location);

/// `ModelFacts::builtFor`, for a model that is built with these options.
std::vector<std::string> settingsInGraph(const CompileOptions &options);

/// Gives `micro_batch_size: auto` the size of a model that verify-model has accepted. Throws
/// InputError if the recipe would have built other inputs or another objective.
void fitToGraph(CompileOptions &options, mlir::ModuleOp model);

} // namespace lfc
