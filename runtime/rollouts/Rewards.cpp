#include "runtime/rollouts/Rewards.h"

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/ranks/Launcher.h"
#include "runtime/support/Json.h"
#include "runtime/weights/AdapterFolder.h"

#include <nlohmann/json.hpp>

#include <cmath>

namespace lfc::runtime {
namespace {

Coprocess startWorkers(std::vector<std::string> python) try {
  if (python.empty())
    throw InputError("rewards need lfc's Python package, which lfc-run starts; train with that");
  python.emplace_back("rewards");
  return {std::move(python), launcherVariables()};
} catch (const NotStarted &error) {
  throw InputError("rewards need Python, and {}; set LFC_PYTHON to one that has lfc's requirements",
                   error.what());
}

/// The folder whose tokenizer the prompts went through.
fs::path tokenizerOf(const RunOptions &options) {
  fs::path adapter =
      findModelFolder(options.loraInit.value_or(options.from ? options.from->checkpoint : ""));
  return !adapter.empty() && isAdapterFolder(adapter) && isFile(adapter / "tokenizer.json")
             ? adapter
             : options.model;
}

} // namespace

Rewards::Rewards(const schema::Artifact &artifact, const RunOptions &options,
                 std::vector<std::string> python, uint64_t steps)
    : options(options), workers(startWorkers(std::move(python))) {
  json rewards = json::array();
  for (const RewardOptions &reward : options.policy.rewards)
    rewards.push_back({{"source", reward.source}, {"function", reward.function}});
  std::optional<std::string> answer = workers.ask(
      requestText({{"tokenizer", tokenizerOf(options)},
                   {"rewards", rewards},
                   {"steps", steps},
                   {"seq_length", artifact.seq_length()},
                   {"seed", streamSeed(options, "sampling")},
                   {"timeout", options.timeoutSeconds ? json(*options.timeoutSeconds) : json()},
                   {"lfc", thisProgram().parent_path() / "lfc"}}));
  if (!answer)
    throw InputError("the process for rewards ended as it started; see above");
  json reply = parseJson(*answer, "the rewards' answer");
  if (reply.contains("error"))
    throw InputError("grpo.rewards: {}", reply["error"].get<std::string>());
  reply.at("names").get_to(names);
}

std::vector<Verdict> Rewards::judge(std::span<const Completion> completions, uint64_t step) {
  json rows = json::array();
  for (const Completion &each : completions)
    rows.push_back({{"record", each.prompt->record},
                    {"prompt_ids", each.prompt->tokens},
                    {"completion_ids", each.own()}});
  std::optional<std::string> answer = workers.ask(requestText({{"step", step}, {"rows", rows}}));
  if (!answer)
    throw RewardFailure("the process for rewards ended in step {}", step);
  json reply = parseJson(*answer, "the rewards' answer");
  if (reply.contains("error"))
    throw RewardFailure("{}", reply["error"].get<std::string>());
  reply.at("metrics").get_to(logged);

  std::vector<Verdict> verdicts;
  for (const json &row : reply.at("rows")) {
    Verdict &verdict = verdicts.emplace_back(
        Verdict{row.at("prompt"), row.at("completion"), {}, NAN, dumpJson(row.at("extra"))});
    for (const json &reward : row.at("rewards")) {
      double weight = options.policy.rewards.at(verdict.rewards.size()).weight;
      verdict.rewards.push_back(reward.is_null() ? NAN : reward.get<double>());
      if (!reward.is_null())
        verdict.reward =
            (std::isnan(verdict.reward) ? 0 : verdict.reward) + weight * verdict.rewards.back();
    }
  }
  return verdicts;
}

Moments::Moments(std::span<const double> values) {
  // Welford's sums are exactly 0 for equal values.
  double count = 0, squares = 0;
  for (double value : values)
    if (!std::isnan(value)) {
      double distance = value - mean;
      mean += distance / ++count;
      squares += distance * (value - mean);
    }
  mean = count > 0 ? mean : NAN;
  deviation = count > 1 ? std::sqrt(squares / (count - 1)) : NAN;
}

std::vector<float> advantagesOf(std::span<const double> rewards, uint64_t groupSize) {
  std::vector<float> advantages;
  for (size_t first = 0; first < rewards.size(); first += groupSize) {
    const Moments group(rewards.subspan(first, groupSize));
    for (double reward : rewards.subspan(first, groupSize)) {
      double advantage = (reward - group.mean) / (group.deviation + 1e-4);
      advantages.push_back(std::isnan(advantage) ? 0 : static_cast<float>(advantage));
    }
  }
  return advantages;
}

} // namespace lfc::runtime
