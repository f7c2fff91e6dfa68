// Refuses sizes and layouts that no pass could take. Each check throws InputError.

#pragma once

#include "tools/lib/compiler/Compiler.h"

#include "mlir/IR/BuiltinOps.h"

namespace lfc {

/// Those that each replica takes in a step.
int64_t microBatchesOf(const CompileOptions &options);

/// With the limits on a config's sizes, this keeps a tensor's bytes far inside 64 bits.
void checkBatch(const CompileOptions &options);
/// And this keeps their sum there.
void checkAddressable(mlir::ModuleOp model, const CompileOptions &options);

void checkCollectives(const CompileOptions &options);
void checkLayout(mlir::ModuleOp model, const CompileOptions &options);

} // namespace lfc
