#pragma once

#include "dialects/exec/Exec.h"
#include "runtime/options/Optimization.h"

#include "mlir/Pass/Pass.h"

namespace lfc::passes {

#define GEN_PASS_DECL
#include "passes/Passes.h.inc"
#define GEN_PASS_REGISTRATION
#include "passes/Passes.h.inc"

/// With a recipe's `optimizer.groups`, which no option of a pass can spell.
std::unique_ptr<mlir::Pass> createApplyOptimizerRules(const Optimization &optimization);

} // namespace lfc::passes
