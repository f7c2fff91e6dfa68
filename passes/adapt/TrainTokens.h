#pragma once

#include "mlir/IR/BuiltinOps.h"

#include <string>

namespace lfc::passes {

/// Gives a frozen embedding and head a small table each, whose rows stand in for those of `ids`;
/// tied ones share theirs. `renamed` is as in `apply-lora`, which this follows.
mlir::LogicalResult trainTokens(mlir::ModuleOp model, llvm::ArrayRef<int64_t> ids,
                                llvm::ArrayRef<std::string> renamed);

} // namespace lfc::passes
