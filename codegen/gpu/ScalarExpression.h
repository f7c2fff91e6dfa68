// The C++ spelling of scalar types, constants and elementwise operations, in terms of Prelude.h.
// Each function fails on what it cannot spell, and leaves the diagnostic to its caller.

#pragma once

#include "mlir/IR/Operation.h"

#include <string>

namespace lfc::codegen {

mlir::FailureOr<llvm::StringRef> spellScalarType(mlir::Type type);

mlir::FailureOr<std::string> spellConstant(mlir::Attribute value);

/// One lane of `result`, from the same lane of its op's operands: names or constants.
mlir::FailureOr<std::string> spellElementwise(mlir::OpResult result,
                                              llvm::ArrayRef<std::string> operands);

} // namespace lfc::codegen
