#include "tools/lib/conformance/Trial.h"

#include "runtime/data/Permutation.h"
#include "runtime/support/Json.h"
#include "runtime/weights/Safetensors.h"
#include "tools/lib/Program.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <sstream>

namespace lfc::conformance {
namespace {

/// A count sketch: each value goes, with a random sign, to one of 128 sums. The distance between
/// two tensors' sketches is that between the tensors, with a standard deviation of 6%, and exactly
/// so if they differ in one element. A shorter tensor stays as it is.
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

/// One of metrics.jsonl's numbers, for each step. It is NaN where the step was skipped.
std::vector<float> metricOf(const fs::path &run, const char *key) {
  std::vector<float> values;
  std::istringstream lines(readFile(run / "metrics.jsonl"));
  for (std::string line; std::getline(lines, line);) {
    json step = parseJson(line, "metrics.jsonl");
    values.push_back(step[key].is_number() && !step.contains("skipped") ? step[key].get<float>()
                                                                        : NAN);
  }
  return values;
}

/// Each step's loss and gradient norm, and the sketch of each tensor's first moment, which holds
/// its gradients.
Results resultsOfTraining(const fs::path &run) {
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

class Trial {
public:
  Trial(fs::path lfcRun, fs::path folder) : lfcRun(std::move(lfcRun)), folder(std::move(folder)) {}

  /// Returns the run's folder.
  fs::path train(std::vector<std::string> settings = {}) {
    fs::path output = scratch / std::to_string(++runs);
    settings.insert(settings.begin(), {lfcRun, folder, pathSetting("output", output)});
    runChild(settings, scratch / "cache");
    return output;
  }

  Results trainTwice(bool mustAgree) {
    fs::path first = train(), second = train();
    auto fingerprint = [](const fs::path &run) {
      return readJsonObject(run / "final/lfc_state.json").at("optimizer_fingerprint");
    };
    if (mustAgree && fingerprint(first) != fingerprint(second))
      throw RunError("two deterministic runs gave different gradients");
    Results results = resultsOfTraining(first);
    for (const auto &[name, values] : resultsOfTraining(second))
      results[name + ", with a warm cache"] = values;
    return results;
  }

  /// The folder's data must be one batch.
  Results descend() {
    // With so large an epsilon, Adam's first update is the gradient times lr / eps.
    constexpr double epsilon = 100, stride = 0.02;
    fs::path before = train({"steps=1", fmt::format("optimizer={{lr: {}, eps: {}, weight_decay: 0, "
                                                    "clip_grad_norm: none}}",
                                                    stride * epsilon, epsilon)});
    // A new phase counts its steps from 1, and so draws the same masks.
    fs::path after = train({"steps=2", "optimizer.lr=0", pathSetting("from.checkpoint", before)});
    float loss = metricOf(before, "loss").at(0), norm = metricOf(before, "grad_norm").at(0);
    std::vector<float> later = metricOf(after, "loss");
    // Sums in another order move a loss less than this, and another mask much more.
    if (std::abs(later.at(1) - later.at(0)) < 2e-6 * later.at(0))
      throw RunError("two steps on one batch both had a loss of {}, so the dropout mask does not "
                     "change from step to step",
                     later.at(0));
    return {{"the gradient norm", {norm}},
            {"the loss's fall along the gradient",
             {static_cast<float>((loss - later.at(0)) / (stride * norm * norm))}}};
  }

  Results serve() const {
    std::istringstream lines(
        runChild({lfcRun, folder, "--serve"}, scratch / "cache", readFile(folder / requestsFile)));
    Results results;
    int request = 0;
    for (std::string line; std::getline(lines, line);) {
      if (!line.starts_with('{')) // a message
        continue;
      json answer = parseJson(line, "the server's answer");
      if (answer.contains("error"))
        throw RunError("the server refused a request: {}", answer["error"].dump());
      for (const char *key : {"log_probabilities", "choice_log_probabilities"})
        for (int sequence = 0; const json &list : answer[key]) {
          std::vector<float> values;
          for (const json &value : list)
            values.push_back(value.is_number() ? value.get<float>() : NAN);
          ++sequence;
          if (!values.empty())
            results[fmt::format("sequence {} of request {}", sequence, request)] = sketchOf(values);
        }
      ++request; // the first line answers none
    }
    return results;
  }

private:
  fs::path lfcRun, folder;
  TemporaryFolder scratch;
  int runs = 0;
};

} // namespace

std::string runChild(const std::vector<std::string> &command, const fs::path &cache,
                     std::string_view input) {
  // A collective that has gone wrong waits for ever.
  constexpr std::chrono::minutes timeLimit{10};
  setenv("LFC_CACHE", cache.c_str(), /*overwrite=*/1);
  // So that a read of memory that was never written spoils the result.
  setenv("LFC_POISON", "1", /*overwrite=*/0);
  Ended ended = runCommand(command, timeLimit, {.input = input});
  // A run goes on without a kernel that failed at load, and would then pass.
  size_t start = ended.output.find(ended.status == 0 ? "lfc's tensor-core kernel for" : "error: ");
  if (ended.status == 0 && start == std::string::npos)
    return ended.output;
  std::string message = ended.output.substr(start == std::string::npos ? 0 : start, 2000);
  throw RunError("status {}: {}", ended.status,
                 message.substr(0, message.find_last_not_of('\n') + 1));
}

Results runTrial(Procedure procedure, const fs::path &lfcRun, const fs::path &folder) {
  Trial trial(lfcRun, fs::absolute(folder));
  if (procedure == Procedure::Train)
    return resultsOfTraining(trial.train());
  if (procedure == Procedure::Descend)
    return trial.descend();
  if (procedure == Procedure::Serve)
    return trial.serve();
  return trial.trainTwice(/*mustAgree=*/procedure == Procedure::Reproduce);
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
