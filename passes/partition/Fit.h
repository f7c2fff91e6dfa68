// Whether a recipe's `parallel` keys fit each other and a model.

#pragma once

#include "dialects/graph/Graph.h"
#include "runtime/options/Parallelism.h"

#include <map>
#include <set>

namespace lfc::passes {

/// The sizes that a layout must divide.
struct ModelSizes {
  /// From a model's graph, before any pass.
  explicit ModelSizes(mlir::ModuleOp model);

  int64_t layers = 0;
  /// Whether some task generates.
  bool decodes = false;
  int64_t length = 1;
  /// The cells of images that a sequence has room for.
  int64_t cells = 0;
  /// Of a micro-batch of all replicas.
  int64_t tokens = 0;
  /// In a layer, and how many a token takes; 0 for a dense model.
  int64_t experts = 0, chosen = 0;
  /// Of each kind of attention: its heads, and its KV heads.
  std::set<std::pair<int64_t, int64_t>> heads;
  /// Of each kind of scan: its heads, its groups, and the size of a group's key.
  std::set<std::array<int64_t, 3>> scans;
  /// The key heads of each kind of delta rule.
  std::set<int64_t> deltaRules;
  /// The most earlier tokens that a convolution reads.
  int64_t halo = 0;
  /// The sizes of the parameters' dimensions, by their names.
  std::map<std::string, std::set<int64_t>> named;
};

/// What keeps a layout from working, for the user; empty if nothing does.
std::string findConflict(const Parallelism &parallel, const ModelSizes &model);

/// A few layouts like `parallel` that work with this batch, each as the overrides that lead to it.
/// They have as many ranks if any does, and else the most below that.
std::vector<std::string> nearestLayouts(const Parallelism &parallel, const ModelSizes &model,
                                        int64_t microBatchesAStep);

} // namespace lfc::passes
