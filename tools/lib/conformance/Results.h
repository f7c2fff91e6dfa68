// What a run gave, in a form small enough to travel, and how far that is from what was expected.

#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace lfc::conformance {

/// By a name that can end the sentence "off by 3e-2 in …".
using Results = std::map<std::string, std::vector<float>>;

/// A count sketch: each value goes, with a random sign, to one of 128 sums. The distance between
/// two tensors' sketches is that between the tensors, with a standard deviation of 6%, and exactly
/// so if they differ in one element. A shorter tensor stays as it is.
std::vector<float> sketchOf(std::span<const float> values);

/// One of metrics.jsonl's numbers, for each step. It is NaN where the step was skipped.
std::vector<float> metricOf(const std::filesystem::path &run, const char *key);

/// Each step's loss and gradient norm, and the sketch of each tensor's first moment, which holds
/// its gradients.
Results resultsOfTraining(const std::filesystem::path &run);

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

} // namespace lfc::conformance
