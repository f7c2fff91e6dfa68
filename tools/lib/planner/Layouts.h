#pragma once

#include "tools/lib/compiler/Compiler.h"
#include "tools/lib/planner/costs/Cluster.h"

namespace lfc::plan {

/// A value for each key that a search sets.
struct Layout {
  Parallelism parallel;
  int64_t microBatchSize = 1;
  std::string recompute = "none";
};

/// What a layout is sought for.
struct Problem {
  /// Its global batch is settled. Of the keys that a search sets, only those that are pinned count.
  CompileOptions options;
  std::set<std::string, std::less<>> pinned;
  ModelSurvey model;
  int64_t devices = 1;
  costs::Cluster cluster;

  bool pins(std::string_view key) const { return pinned.contains(key); }
  int64_t microBatchesOf(const Layout &layout) const {
    return options.globalBatchSize / layout.microBatchSize / layout.parallel.dp;
  }
  CompileOptions optionsFor(const Layout &layout) const;
};

/// Each layout of the devices that suits the model, the batch and the pinned keys, unless another
/// is sure to be better: ZeRO 0 and GPipe never are. None has chosen what to recompute.
std::vector<Layout> layoutsFor(const Problem &problem);

/// Where there is none, why the plainest does not work.
std::string obstacleTo(const Problem &problem);

/// The ways for a layout to trade time for memory, the fastest first.
std::vector<Layout> memoryOptionsOf(const Layout &layout, const Problem &problem);

/// The `KEY=VALUE` settings that lead to it from the default `parallel`.
std::vector<std::string> overridesFor(const Layout &layout);

} // namespace lfc::plan
