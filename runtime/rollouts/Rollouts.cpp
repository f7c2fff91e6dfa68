#include "runtime/rollouts/Rollouts.h"

#include "runtime/ranks/Agreement.h"
#include "runtime/support/Json.h"
#include "runtime/support/Units.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <cmath>
#include <sstream>

namespace lfc::runtime {
namespace {

/// JSON has no NaN.
std::string orNull(double value) { return std::isnan(value) ? "null" : fmt::to_string(value); }

} // namespace

Rollouts::Set::Set(const schema::Artifact &artifact)
    : completions(std::make_shared<Completions>(artifact)),
      data({{completions, 0, completions->sequenceCount()}}, sequenceFormatOf(artifact), false, 0) {
}

Rollouts::Rollouts(const schema::Artifact &artifact, const RunOptions &options, Stepper &stepper,
                   Job &job, const std::vector<std::string> &python, uint64_t steps)
    : artifact(artifact), temperature(static_cast<float>(options.temperature)), stepper(stepper),
      job(job), sequences(artifact, stepper, job.rank()), trained(artifact) {
  if (artifact.objective() == schema::Objective::Grpo)
    onFirstRank(job, [&] { rewards.emplace(artifact, options, python, steps); });
}

std::vector<double> Rollouts::judge(const Set &set, uint64_t step, std::vector<Verdict> &verdicts) {
  std::string failure = askFirstRank(job, [&]() -> std::string {
    try {
      verdicts = rewards->judge(set.completions->all, step);
      return "";
    } catch (const RewardFailure &error) {
      return error.what();
    }
  });
  if (!failure.empty())
    throw Shared<RewardFailure>("{}", failure);
  return listOnFirstRank(job, [&] {
    std::vector<double> sums;
    std::ranges::transform(verdicts, std::back_inserter(sums), &Verdict::reward);
    return sums;
  });
}

Batch Rollouts::take(const Batch &prompts, uint64_t step) {
  figures.clear();
  if (!samplesIn(step))
    return trained.batch();
  Clock::time_point began = Clock::now();
  trained.completions->sample(prompts, sequences, {temperature, static_cast<uint32_t>(step)});
  describeSampling(secondsSince(began));
  std::vector<Verdict> verdicts;
  if (artifact.objective() == schema::Objective::Grpo) {
    began = Clock::now();
    const std::vector<float> advantages =
        advantagesOf(judge(trained, step, verdicts), artifact.rollouts()->generations());
    for (size_t number = 0; number < advantages.size(); ++number)
      trained.completions->all[number].advantage = advantages[number];
    figures.emplace_back("reward_seconds", secondsSince(began));
  }
  if (rewards)
    describeRewards(verdicts);
  if (job.rank() == 0)
    writeLines(verdicts, step);
  return trained.batch();
}

void Rollouts::describeSampling(double seconds) {
  double tokens = 0, entropy = 0, cut = 0, longest = 0, count = 0;
  for (const Completion &each : trained.completions->all) {
    tokens += static_cast<double>(each.size());
    longest = std::max(longest, static_cast<double>(each.size()));
    entropy += each.entropy;
    cut += each.hasStopped() ? 0 : 1;
    ++count;
  }
  figures.emplace_back("completion_length", tokens / count);
  figures.emplace_back("longest_completion", longest);
  figures.emplace_back("cut_short_share", cut / count);
  figures.emplace_back("entropy", entropy / tokens);
  figures.emplace_back("sampling_seconds", seconds);
}

void Rollouts::describeRewards(std::span<const Verdict> verdicts) {
  const std::vector<Completion> &all = trained.completions->all;
  auto momentsOf = [&](const auto &part) {
    std::vector<double> values;
    std::ranges::transform(verdicts, std::back_inserter(values), part);
    return Moments(values);
  };
  const Moments whole = momentsOf(&Verdict::reward);
  figures.emplace_back("reward", whole.mean);
  figures.emplace_back("reward_std", whole.deviation);
  figures.emplace_back("no_advantage_share",
                       static_cast<double>(std::ranges::count(all, 0, &Completion::advantage)) /
                           static_cast<double>(all.size()));
  for (size_t index = 0; index < rewards->names.size(); ++index)
    figures.emplace_back("rewards/" + rewards->names[index],
                         momentsOf([&](const Verdict &each) { return each.rewards[index]; }).mean);
  for (const auto &[name, value] : rewards->logged)
    figures.emplace_back("logged/" + name, value);
}

void Rollouts::writeLines(std::span<const Verdict> verdicts, uint64_t step) {
  text.clear();
  auto out = std::back_inserter(text);
  for (size_t number = 0; const Completion &each : trained.completions->all) {
    fmt::format_to(out, R"({{"step": {}, )", step);
    if (!verdicts.empty()) {
      const Verdict &verdict = verdicts[number++];
      std::vector<std::string> parts;
      parts.reserve(verdict.rewards.size());
      for (double reward : verdict.rewards)
        parts.push_back(fmt::format(R"("{}": {})", rewards->names[parts.size()], orNull(reward)));
      fmt::format_to(
          out,
          R"("reward": {}, "rewards": {{{}}}, "advantage": {}, "prompt": {}, "completion": {}, )",
          orNull(verdict.reward), fmt::join(parts, ", "), each.advantage, dumpJson(verdict.prompt),
          dumpJson(verdict.completion));
      if (verdict.extra != "{}")
        fmt::format_to(out, R"("extra": {}, )", verdict.extra);
    }
    fmt::format_to(out,
                   R"("prompt_ids": {}, "completion_ids": {}, "logprobs": {}}})"
                   "\n",
                   each.prompt->tokens, each.own(), each.logProbabilities);
  }
}

std::span<const Metric> Rollouts::metricsWith(std::span<const Metric> others) {
  metrics.clear();
  for (const auto &[name, value] : figures)
    metrics.push_back({name, value});
  metrics.insert(metrics.end(), others.begin(), others.end());
  return metrics;
}

void Rollouts::resume(const std::string &saved) try {
  std::vector<Completion> &all = trained.completions->all;
  std::istringstream stream(text = saved);
  for (std::string line; std::getline(stream, line);) {
    const json row = json::parse(line);
    Completion &each = all.emplace_back(Completion{.tokens = row.at("prompt_ids"),
                                                   .logProbabilities = row.at("logprobs"),
                                                   .advantage = row.at("advantage")});
    std::ranges::copy(row.at("completion_ids").get<std::vector<int32_t>>(),
                      std::back_inserter(each.tokens));
    auto isKnown = [&](int32_t token) {
      return token >= 0 && std::cmp_less(token, artifact.model()->vocabulary());
    };
    if (each.size() >= each.tokens.size() || each.tokens.size() > artifact.seq_length() + 1 ||
        !std::ranges::all_of(each.tokens, isKnown))
      throw Shared<InputError>("the checkpoint has a completion that does not suit this run");
  }
  if (all.empty() || all.size() % artifact.rollouts()->generations() != 0 ||
      all.size() > artifact.global_batch_size())
    throw Shared<InputError>(
        "the checkpoint has iterations left on {0} completions, but "
        "global_batch_size is {1}; set global_batch_size={0} until those are done",
        all.size(), artifact.global_batch_size());
} catch (const json::exception &error) {
  throw Shared<InputError>("the checkpoint's completions are damaged: {}", error.what());
}

double Rollouts::validate(const Batch &prompts, uint64_t step) {
  const uint64_t group = artifact.rollouts()->generations(),
                 each = artifact.global_batch_size() / group;
  Set set(artifact);
  std::vector<double> sums;
  double losses = 0, targets = 0;
  for (uint64_t done = 0; done < prompts.sequences; done += each) {
    set.completions->sample(
        {prompts.data, prompts.position + done, std::min(each, prompts.sequences - done)},
        sequences, {temperature}, done * group);
    if (artifact.objective() == schema::Objective::Grpo) {
      std::vector<Verdict> verdicts;
      std::ranges::copy(judge(set, step, verdicts), std::back_inserter(sums));
      continue;
    }
    const Batch batch = set.batch();
    losses += stepper.evaluate(batch).first;
    targets += static_cast<double>(set.data.sizeOf(0, batch.sequences).targets);
  }
  return sums.empty() ? losses / targets : Moments(sums).mean;
}

} // namespace lfc::runtime
