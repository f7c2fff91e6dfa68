// A recipe's pipeline, and the names of the places in it.

#pragma once

#include "passes/Pipeline.h"
#include "tools/lib/compiler/Compiler.h"

namespace lfc {

/// `model` is the place before the first pass. Every other stage is a pass.
constexpr llvm::StringLiteral modelStage = "model", verifiedStage = "verify-model",
                              adaptedStage = "apply-optimizer-rules", plannedStage = "plan-memory",
                              finalStage = "verify-ranks";

/// Settles what is `auto` and goes by the target. What the search for a plan may change starts at
/// the fastest choice.
passes::PipelineOptions pipelineOptionsFor(const CompileOptions &options);

/// `f32`, `bf16` or `fp8`.
std::string precisionOf(const passes::PipelineOptions &pipeline);

/// Adds the stages that follow `after`, or all if it is empty, up to `last`. Throws InputError if
/// one of the `added` pipelines does not parse.
void addStages(mlir::OpPassManager &manager, const CompileOptions &options,
               passes::PipelineOptions pipeline, llvm::StringRef after, llvm::StringRef last,
               llvm::ArrayRef<AddedPasses> added = {});

} // namespace lfc
