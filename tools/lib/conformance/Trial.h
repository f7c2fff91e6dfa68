// Puts a check's staged folder through lfc-run. The CPU's folder and the target's go the same way.

#pragma once

#include "tools/lib/conformance/Results.h"

namespace lfc::conformance {

enum class Procedure {
  Train,
  /// Trains again with the cache that the first run filled. Nothing is tuned then, so a library's
  /// first call comes while a graph is captured.
  TrainTwice,
  /// The same, and the two runs must agree in every bit.
  Reproduce,
  /// For a library that draws its own dropout mask, so that no gradient can be compared. It takes
  /// a step down the gradient, and measures the loss again under the same mask. That falls by as
  /// much as the gradient predicts only if the backward pass had the forward pass's mask.
  Descend,
  /// Answers the folder's `requestsFile`.
  Serve
};

inline constexpr const char *requestsFile = "requests.jsonl";

/// Runs lfc or lfc-run with that cache, and returns what it prints. Throws RunError with its
/// message if it fails.
std::string runChild(const std::vector<std::string> &command, const std::filesystem::path &cache,
                     std::string_view input = {});

/// `KEY=PATH`, as an argument for either.
std::string pathSetting(std::string_view key, const std::filesystem::path &path);

/// It starts from an empty cache, and writes nothing in `folder`. Throws RunError.
Results runTrial(Procedure procedure, const std::filesystem::path &lfcRun,
                 const std::filesystem::path &folder);

} // namespace lfc::conformance
