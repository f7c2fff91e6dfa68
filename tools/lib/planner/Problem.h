#pragma once

#include "tools/lib/compiler/Compiler.h"
#include "tools/lib/planner/costs/Cluster.h"

#include <set>

namespace lfc::plan {

/// What a layout is sought for.
struct Problem {
  /// Its global batch is settled. Of the keys that a search sets, only those that are pinned count.
  CompileOptions options;
  std::set<std::string, std::less<>> pinned;
  ModelSurvey model;
  int64_t devices = 1;
  costs::Cluster cluster;

  bool pins(std::string_view key) const { return pinned.contains(key); }
};

/// A value for each key that a search sets.
struct Layout {
  Parallelism parallel;
  int64_t microBatchSize = 1;
  std::string recompute = "none";
};

} // namespace lfc::plan
