#pragma once

#include "models/Balancing.h"
#include "models/Objective.h"

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"

#include <nlohmann/json_fwd.hpp>

#include <string>
#include <vector>

namespace lfc::models {

/// One micro-batch of all replicas together.
struct BatchShape {
  int64_t rows = 0, length = 0;
  /// These three are `graph::BatchAttr`'s.
  int64_t sequence = 0, slots = 0;
  bool counted = false;
  /// Whether the loss head takes only the tokens that have a target.
  bool gathersTargets = false;
  /// Whether attention's spans have room for the gap that a shared prompt leaves.
  bool hasLongSpans = false;
  /// The most pairs of a step.
  int64_t pairsInStep = 0;
  /// In generating, `sequence` is the cache's length, and a prompt goes in so many tokens at a
  /// time.
  int64_t chunk = 0;
};

/// As the artifact's `Vision`.
struct ImageFormat {
  int64_t patches = 0, patchSize = 0, mergeSize = 0, imageToken = 0, width = 0;
  std::vector<int64_t> rowSteps, columnSteps;
};

/// What the runtime must know of a model, beside its graph.
struct ModelFacts {
  int64_t vocabulary = 0;
  std::string basePrefix;
  /// Endings of the names of tensors in published files that are not weights.
  std::vector<std::string> ignoredSuffixes;
  /// Beginnings of the names of weights that the graph does not use.
  std::vector<std::string> sparePrefixes;
  /// Parameters that the task adds to the model.
  std::vector<std::string> newTensors;
  std::string head = "lm_head";
  std::optional<ImageFormat> images;
  /// SAVED=LOADED, for the parts of names that transformers changes as it loads the model. Adapters
  /// follow those that begin a name, and PEFT converts the others itself.
  std::vector<std::string> renamed;
  /// Parts of the names of modules whose adapters PEFT does not load.
  std::vector<std::string> beyondPeft;
};

/// The keys of a config that the user set. So that none is set in vain, a changed key may not be
/// one that another hides, and an added key must be one that the family reads.
struct Overrides {
  llvm::ArrayRef<std::string> changed;
  llvm::ArrayRef<std::string> added;
};

/// Adds to `module` the parameters of the model that `configJson` describes, and its forward pass
/// twice: `@train`, which has dropout and an objective, and `@evaluate`. To generate, it adds
/// `@prefill`, `@score` and `@decode` instead, and `@encode` for images.
llvm::Expected<ModelFacts> buildModel(mlir::ModuleOp module, llvm::StringRef configJson,
                                      BatchShape batch, Overrides overrides, Balancing balancing,
                                      const Objective &objective, nlohmann::json *used = nullptr);

} // namespace lfc::models
