#pragma once

#include "passes/Pipeline.h"
#include "tools/lib/compiler/Batching.h"

namespace lfc {

/// The part of an artifact that comes from the recipe, and not from the module.
schema::ArtifactT describeArtifact(const CompileOptions &options,
                                   const passes::PipelineOptions &pipeline,
                                   const ModelTraits &traits);

} // namespace lfc
