// An excerpt is a model's training step with only some of its layers, which keep their numbers. It
// compiles in a moment, and shows the planner what each of them costs.

#pragma once

#include "dialects/exec/Exec.h"
#include "tools/lib/compiler/Compiler.h"

namespace lfc {

/// For a model after `adaptedStage`. What a remaining op needs of another layer stays.
void keepOnlyLayers(mlir::ModuleOp model, const std::set<int64_t> &layers);

/// For a planned program that has one stage.
StageBytes stageBytesOf(const exec::Program &program, const codegen::Target &target);

} // namespace lfc
