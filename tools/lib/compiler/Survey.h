#pragma once

#include "tools/lib/compiler/ModelSurvey.h"

#include "mlir/IR/BuiltinOps.h"

namespace lfc {

/// From the graph of one row, before the pipeline.
ModelSurvey surveyModel(mlir::ModuleOp model);

} // namespace lfc
