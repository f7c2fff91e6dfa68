#pragma once

#include "tools/lib/compiler/PassRunner.h"

namespace lfc {

/// For a model after `verifiedStage`. Throws InputError for sizes or a layout that no pass could
/// take. A `graph` may set `options.microBatchSize`.
void checkModel(mlir::ModuleOp model, CompileOptions &options);

/// Makes the module that the pipeline starts from: the model that the config describes, or the
/// recipe's `graph`. Throws InputError for one that does not suit the recipe.
class FrontEnd {
public:
  /// It changes `options.microBatchSize`.
  FrontEnd(CompileOptions &options, PassRunner &runner);

  /// The micro-batch sizes to try, the best first.
  std::vector<int64_t> sizesToTry();

  /// For `options.microBatchSize`, as it is after `verifiedStage`.
  mlir::OwningOpRef<mlir::ModuleOp> makeModel();

  /// Of the last model.
  const ModelTraits &traits() const { return lastTraits; }

private:
  mlir::OwningOpRef<mlir::ModuleOp> build(const models::BatchShape &shape);

  CompileOptions &options;
  PassRunner &runner;
  ModelTraits lastTraits;
};

} // namespace lfc
