// Puts a check's staged folder through lfc-run. The CPU's folder and the target's go the same way.

#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace lfc::conformance {

/// What a run gave, small enough to travel, by a name that can end the sentence "off by 3e-2 in …".
using Results = std::map<std::string, std::vector<float>>;

/// As a share of the norm of `wanted`; infinite where a value is missing or not finite.
double distance(std::span<const float> found, std::span<const float> wanted);

struct Expected {
  std::vector<float> values;
  /// For `distance`.
  double tolerance = 0;
};
using Expectations = std::map<std::string, Expected>;

struct Difference {
  double error = 0, tolerance = 0;
  std::string where;
};

/// The one that uses the most of its tolerance.
Difference worstDifference(const Results &found, const Expectations &expected);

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

/// It starts from an empty cache, and writes nothing in `folder`. Throws RunError.
Results runTrial(Procedure procedure, const std::filesystem::path &lfcRun,
                 const std::filesystem::path &folder);

} // namespace lfc::conformance
