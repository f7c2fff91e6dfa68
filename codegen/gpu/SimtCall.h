#pragma once

#include "mlir/IR/Operation.h"

#include <string>

namespace lfc::codegen {

/// A `simt` op in C++, in terms of Prelude.h and, for NVIDIA's instructions, of TensorCores.h.
struct SimtCall {
  /// The op's results lie in the array `results`, which starts as `initial` or as zeros.
  SimtCall(mlir::Operation *op, llvm::StringRef results,
           llvm::function_ref<std::string(mlir::Value)> nameOf);

  mlir::ValueRange initial;
  std::string statement;
};

} // namespace lfc::codegen
