// The keys of `grpo` and `distill`.

#include "runtime/recipe/Readers.h"

#include <fmt/core.h>

#include <cmath>

namespace lfc::recipe {
namespace {

using models::Task;

constexpr Range weights{[](double x) { return std::abs(x) <= 1e9; }, "a number"};

runtime::RewardOptions readReward(Value &value) {
  auto ofFunction = [](Value &own) {
    auto [file, name] = readFunction(own);
    return runtime::RewardOptions{file, name};
  };
  if (value.kind() != Node::Kind::Map)
    return ofFunction(value);
  auto members = value.someMembers({"function", "model", "weight"});
  auto &function = members[0], &model = members[1], &weight = members[2];
  runtime::RewardOptions reward;
  if (function && !model) {
    reward = ofFunction(*function);
  } else if (model && !function) {
    std::filesystem::path folder;
    std::optional<std::string> hubName;
    readModelName(*model, folder, hubName);
    reward.source = hubName.value_or(folder);
  } else {
    value.object("a reward has either a `function` or a `model`");
  }
  reward.weight = weight ? weight->number(weights) : 1;
  return reward;
}

} // namespace

void readRewards(Value &value, Recipe &recipe) {
  if (value.means("[]") || value.is("none"))
    return;
  isForTask(value, recipe, Task::Grpo, /*isDefault=*/false);
  std::vector<runtime::RewardOptions> &rewards = recipe.run.policy.rewards;
  if (value.kind() != Node::Kind::List)
    return rewards.push_back(readReward(value));
  for (Value &item : value.items("a list"))
    rewards.push_back(readReward(item));
}

int64_t readMaxTokens(Value &value, const Recipe &recipe, Task task) {
  const int64_t count = value.integer(1, maxSize);
  if (recipe.objective.task == task && count >= recipe.seqLength)
    value.object(fmt::format("seq_length, {}, must hold a prompt too; lower this, or raise that",
                             recipe.seqLength));
  return count;
}

void readTeacher(Value &value, Recipe &recipe) {
  if (!value.is("none") && isForTask(value, recipe, Task::Distill, /*isDefault=*/false))
    readModelName(value, recipe.run.teacher, recipe.teacherHubName);
}

void readDistilledTokens(Value &value, Recipe &recipe) {
  const bool isAuto = value.is("auto"), onPolicy = recipe.objective.distillation.onPolicy;
  if (!isAuto && !onPolicy)
    value.object(
        "the student writes no completions; set distill.on_policy=true, or leave the key out");
  if (onPolicy)
    recipe.objective.rollouts.maxTokens = isAuto ? std::clamp<int64_t>(recipe.seqLength / 2, 1, 512)
                                                 : readMaxTokens(value, recipe, Task::Distill);
}

void readSamplingBatchSize(Value &value, Recipe &recipe) {
  if (value.is("auto"))
    return;
  recipe.samplingBatchSize = value.integer(1, 1 << 12);
  if (!recipe.objective.samples())
    value.object("this task samples nothing; leave the key out");
}

void readPack(Value &value, Recipe &recipe) {
  recipe.objective.packed = value.boolean();
  if (recipe.objective.packed && recipe.objective.samples())
    value.object("completions always lie end to end; leave the key out");
}

void refuseInSampling(const Value &value, const Recipe &recipe, bool isSet) {
  if (isSet && recipe.objective.samples())
    value.object(
        "the model that trains must be the one that sampled its completions; leave the key "
        "out");
}

} // namespace lfc::recipe
