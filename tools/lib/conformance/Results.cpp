#include "tools/lib/conformance/Results.h"

#include "runtime/data/Permutation.h"
#include "runtime/support/Error.h"
#include "runtime/support/Json.h"
#include "runtime/weights/Safetensors.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <sstream>

namespace lfc::conformance {

std::vector<float> sketchOf(std::span<const float> values) {
  constexpr size_t width = 128;
  if (values.size() <= width)
    return {values.begin(), values.end()};
  std::vector<double> sums(width);
  for (size_t index = 0; index < values.size(); ++index) {
    uint64_t bits = runtime::splitMix(0, index);
    sums[bits % width] += bits >> 63 ? -values[index] : values[index];
  }
  return {sums.begin(), sums.end()};
}

std::vector<float> metricOf(const std::filesystem::path &run, const char *key) {
  std::vector<float> values;
  std::istringstream lines(readFile(run / "metrics.jsonl"));
  for (std::string line; std::getline(lines, line);) {
    nlohmann::json step = parseJson(line, "metrics.jsonl");
    values.push_back(step[key].is_number() && !step.contains("skipped") ? step[key].get<float>()
                                                                        : NAN);
  }
  return values;
}

Results resultsOfTraining(const std::filesystem::path &run) {
  Results results;
  for (auto [key, words] : {std::pair{"loss", "loss"}, {"grad_norm", "gradient norm"}})
    for (int step = 0; float value : metricOf(run, key))
      results[fmt::format("the {} of step {}", words, ++step)] = {value};
  for (const auto &[name, tensor] : runtime::listSafetensors(run / "final/optimizer", "state"))
    if (name.find("exp_avg_sq") == std::string::npos) {
      std::vector<float> values(runtime::elementCount(tensor.shape));
      runtime::TensorReader(tensor).read(0, values);
      results[name] = sketchOf(values);
    }
  return results;
}

double distance(std::span<const float> found, std::span<const float> wanted) {
  // A gradient that is zero in exact arithmetic is all rounding, so its norm is no measure.
  constexpr double leastNorm = 1e-4;
  if (found.size() != wanted.size())
    return INFINITY;
  double off = 0, norm = 0;
  for (size_t index = 0; index < wanted.size(); ++index) {
    off += std::pow(double{found[index]} - wanted[index], 2);
    norm += std::pow(wanted[index], 2);
  }
  double error = std::sqrt(off) / std::max(std::sqrt(norm), leastNorm);
  return std::isfinite(error) ? error : INFINITY;
}

Difference worstDifference(const Results &found, const Expectations &expected) {
  Difference worst;
  for (const auto &[name, wanted] : expected) {
    auto own = found.find(name);
    double error = own == found.end() ? INFINITY : distance(own->second, wanted.values);
    if (worst.where.empty() || error / wanted.tolerance > worst.error / worst.tolerance)
      worst = {error, wanted.tolerance, name};
  }
  return worst;
}

} // namespace lfc::conformance
