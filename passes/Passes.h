#pragma once

#include "dialects/exec/Exec.h"

#include "mlir/Pass/Pass.h"

namespace lfc::passes {

#define GEN_PASS_DECL
#include "passes/Passes.h.inc"
#define GEN_PASS_REGISTRATION
#include "passes/Passes.h.inc"

} // namespace lfc::passes
