// A recipe's pipeline, the names of the places in it, and what the artifact says of it.

#pragma once

#include "passes/Pipeline.h"
#include "tools/lib/compiler/Batching.h"

namespace lfc {

/// `model` is the place before the first pass. Every other stage is a pass.
constexpr llvm::StringLiteral modelStage = "model", verifiedStage = "verify-model",
                              adaptedStage = "apply-optimizer-rules", plannedStage = "plan-memory",
                              finalStage = "verify-ranks";

/// Settles what is `auto` and goes by the target. What the search for a plan may change starts at
/// the fastest choice.
passes::PipelineOptions pipelineOptionsFor(const CompileOptions &options);

/// Adds the stages that follow `after`, or all if it is empty, up to `last`. Throws InputError if
/// one of the `added` pipelines does not parse.
void addStages(mlir::OpPassManager &manager, const CompileOptions &options,
               passes::PipelineOptions pipeline, llvm::StringRef after, llvm::StringRef last,
               llvm::ArrayRef<AddedPasses> added = {});

/// The part of an artifact that comes from the recipe, and not from the module.
schema::ArtifactT describeArtifact(const CompileOptions &options,
                                   const passes::PipelineOptions &pipeline,
                                   const ModelTraits &traits);

} // namespace lfc
