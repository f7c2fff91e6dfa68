#pragma once

#include "mlir/Pass/Pass.h"

namespace lfc {

/// `lfc-pipeline`: every stage of `lfc compile`, on a model. Its options are that command's
/// `[RECIPE] KEY=VALUE...`. It searches for no plan, so `recompute: auto` recomputes nothing.
std::unique_ptr<mlir::Pass> createRecipePipeline();

} // namespace lfc
