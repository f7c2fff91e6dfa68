// What a module says of its model beside the ops, in its `graph.model` attribute:
//
//   module attributes {graph.model = {base_prefix = "model.", vocabulary = 128 : i64}}
//
// The attribute has an entry for each field that differs from its default. To add a field, declare
// it and name it in `fields`. It may be an int64_t, a string, another struct with `fields`,
// or a vector or an optional of any of these.

#pragma once

#include "dialects/graph/Graph.h"

#include <string>
#include <vector>

namespace lfc::graph {

/// As the artifact's `Vision`.
struct ImageFormat {
  int64_t patches = 0, patchSize = 0, mergeSize = 0, imageToken = 0, width = 0;
  std::vector<int64_t> rowSteps, columnSteps;

  void fields(auto &&field) {
    field("patches", patches);
    field("patch_size", patchSize);
    field("merge_size", mergeSize);
    field("image_token", imageToken);
    field("width", width);
    field("row_steps", rowSteps);
    field("column_steps", columnSteps);
  }
};

/// In the order of the artifact's `Stacking`, which says what they mean.
constexpr std::array<llvm::StringLiteral, 4> stackings = {"", "output_major", "input_major",
                                                          "interleaved"};

/// How a model's files hold it.
struct FileFacts {
  int64_t vocabulary = 0;
  std::string basePrefix;
  /// Endings of the names of tensors in published files that are not weights.
  std::vector<std::string> ignoredSuffixes;
  /// Beginnings of the names of weights that the graph does not use.
  std::vector<std::string> sparePrefixes;
  /// SAVED=LOADED, for the parts of names that transformers changes as it loads the model. Adapters
  /// follow those that begin a name, and PEFT converts the others itself.
  std::vector<std::string> renamed;
  /// One of `stackings`, if checkpoints hold a parameter's `matrices` as one tensor of its name.
  std::string stacking;

  void fields(auto &&field) {
    field("vocabulary", vocabulary);
    field("base_prefix", basePrefix);
    field("ignored_suffixes", ignoredSuffixes);
    field("spare_prefixes", sparePrefixes);
    field("renamed", renamed);
    field("stacking", stacking);
  }
};

struct ModelFacts : FileFacts {
  /// Parameters that the task adds to the model.
  std::vector<std::string> newTensors;
  std::optional<ImageFormat> images;
  /// Parts of the names of modules whose adapters PEFT does not load.
  std::vector<std::string> beyondPeft;
  /// Parameters that the model's files hold in MXFP4, and that a base keeps so.
  std::vector<std::string> inMxfp4;
  /// KEY=VALUE, for the recipe's keys that shaped the ops and are not at their defaults.
  std::vector<std::string> builtFor;
  std::optional<FileFacts> teacher;

  void fields(auto &&field) { // NOLINT(bugprone-derived-method-shadowing-base-method)
    FileFacts::fields(field);
    field("new_tensors", newTensors);
    field("images", images);
    field("beyond_peft", beyondPeft);
    field("in_mxfp4", inMxfp4);
    field("built_for", builtFor);
    field("teacher", teacher);
  }
};

constexpr llvm::StringLiteral modelKey = "graph.model";

/// The defaults, for a module without the attribute.
ModelFacts modelFactsOf(mlir::ModuleOp module);
void setModelFacts(mlir::ModuleOp module, const ModelFacts &facts);
mlir::LogicalResult verifyModelFacts(mlir::Operation *op, mlir::Attribute facts);

/// If the parameter is a router's correction bias, leaves it as it is loaded.
void stopBalancing(ParameterOp parameter);

} // namespace lfc::graph
