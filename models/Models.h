#pragma once

#include "dialects/graph/Model.h"
#include "models/Traces.h"
#include "runtime/options/Balancing.h"
#include "runtime/options/Objective.h"

#include "llvm/Support/Error.h"

#include <nlohmann/json_fwd.hpp>

namespace lfc::models {

/// One micro-batch of all replicas together.
struct BatchShape {
  int64_t batchSize = 0, length = 0;
  /// These three are `graph::BatchAttr`'s.
  int64_t sequence = 0, slots = 0;
  bool counted = false;
  /// Whether the loss head takes only the tokens that have a target.
  bool gathersTargets = false;
  /// Whether attention's spans have room for the gap that a shared prompt leaves.
  bool hasLongSpans = false;
  /// The most pairs of a step.
  int64_t pairsInStep = 0;
  /// For the tasks that generate: each of `replicas` caches so many `sequences`, whose prompts go
  /// in by chunks of so many tokens. With no sequences there are no such tasks.
  int64_t replicas = 1, sequences = 0, chunk = 0;
};

using graph::ImageFormat;
using graph::ModelFacts;

/// The keys of a config that the user set. So that none is set in vain, a changed key may not be
/// one that another hides, and an added key must be one that the family reads.
struct Overrides {
  llvm::ArrayRef<std::string> changed;
  llvm::ArrayRef<std::string> added;
};

/// Adds to `module` the parameters of the model that `configJson` describes, and its forward pass
/// twice: `@train`, which has dropout and an objective, and `@evaluate`. To generate, it adds
/// `@prefill`, `@score` and `@decode` instead, and `@encode` for images. An objective that samples
/// has `@prefill` and `@decode` too.
llvm::Expected<ModelFacts> buildModel(mlir::ModuleOp module, llvm::StringRef configJson,
                                      BatchShape batch, Overrides overrides, Balancing balancing,
                                      const Objective &objective, const Traces &traces = {},
                                      llvm::StringRef teacherConfig = "",
                                      nlohmann::json *used = nullptr);

} // namespace lfc::models
