#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"

#include <string>
#include <vector>

namespace lfc::models {

/// One micro-batch.
struct BatchShape {
  int64_t rows = 0;
  int64_t length = 0;
};

/// What the runtime must know of a model, beside its graph.
struct ModelFacts {
  int64_t vocabulary = 0;
  std::string basePrefix;
  /// Endings of the names of tensors in published files that are not weights.
  std::vector<std::string> ignoredSuffixes;
};

/// Adds to `module` the parameters of the model that `configJson` describes, and its forward pass
/// twice: `@train`, which has dropout and an objective, and `@evaluate`.
///
/// `requiredKeys` are keys that the user added to the config. One that the family does not read is
/// an error, since it is most likely mistyped.
llvm::Expected<ModelFacts> buildModel(mlir::ModuleOp module, llvm::StringRef configJson,
                                      BatchShape batch, llvm::ArrayRef<std::string> requiredKeys);

} // namespace lfc::models
