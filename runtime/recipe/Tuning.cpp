#include "runtime/recipe/Readers.h"

#include <fmt/core.h>

#include <algorithm>

namespace lfc::recipe {
namespace {

using models::Task;

constexpr Range belowHalf{[](double x) { return x >= 0 && x < 0.5; },
                          "a number from 0 to below 0.5"};

std::vector<std::string> readTargets(Value &value) {
  constexpr std::string_view needed = "modules' names such as [q_proj, v_proj]";
  if (value.is("all-linear"))
    return {};
  if (value.kind() != Node::Kind::List)
    return {value.text(needed)};
  std::vector<std::string> names;
  for (Value &item : value.items(needed))
    names.push_back(item.text("a module's name"));
  return names;
}

} // namespace

void readLora(Value &value, Recipe &recipe) {
  if (value.is("none"))
    return;
  auto members = value.someMembers({"rank", "alpha", "targets", "dropout", "base", "local_layers",
                                    "local_lr", "local_lr_ratio"});
  Lora &lora = recipe.lora.emplace();
  auto member = members.begin();
  if (auto &rank = *member++)
    lora.rank = rank->integer(1, 1 << 12);
  if (auto &alpha = *member++)
    lora.alpha = alpha->number(positive);
  if (auto &targets = *member++)
    lora.targets = readTargets(*targets);
  if (auto &dropout = *member++) {
    lora.dropout = dropout->number(belowOne);
    refuseInSampling(*dropout, recipe, lora.dropout > 0);
  }
  if (auto &base = *member++)
    lora.nf4 = base->oneOf({"none", "nf4"}) == "nf4";
  if (auto &layers = *member++) {
    lora.localLayers = layers->integer(0);
    if (lora.localLayers > 0 && recipe.objective.task == Task::Grpo)
      layers->object("the local rule knows nothing of rewards; leave the key out");
  }
  for (double *field : {&lora.localLr, &lora.localLrRatio})
    if (auto &rate = *member++) {
      *field = rate->number(positive);
      if (lora.localLayers == 0)
        rate->object(
            "no layer learns by the local rule; set lora.local_layers, or leave the key out");
    }
  if (recipe.balancing.biasUpdateRate.value_or(0) != 0)
    value.object(
        "moe.bias_update_rate would change the base, which an adapter's checkpoint does not "
        "hold; leave that key out");
}

void readLoraInit(Value &value, Recipe &recipe) {
  if (value.is("none"))
    return;
  recipe.run.loraInit = value.path("a PEFT folder, or a run's");
  if (!recipe.lora)
    value.object(
        "lora is none; set lora.rank, lora.alpha and lora.targets as that adapter has them");
  if (recipe.run.from)
    value.object("from.checkpoint gives the adapter too; keep one of the two");
}

void readAddedTokens(Value &value, Recipe & /*recipe*/) {
  if (!value.means("[]"))
    value.object("lfc cannot add tokens yet; add them with transformers, call "
                 "resize_token_embeddings, and name them in tokens.train");
}

void readTrainedTokens(Value &value, Recipe &recipe) {
  constexpr size_t most = 256; // each is a comparison in the embedding's kernel
  recipe.choosesTokens = value.is("auto");
  if (recipe.choosesTokens || value.is("none") || value.means("[]"))
    return;
  std::vector<std::string> names;
  std::vector<int64_t> ids;
  for (Value &item : value.items("auto, none, or a list of tokens or their ids")) {
    const std::string &name = item.text("a token or its id");
    if (std::ranges::count(names, name) > 0)
      continue;
    names.push_back(name);
    if (name.find_first_not_of("0123456789") == std::string::npos)
      ids.push_back(item.integer(0));
  }
  if (!recipe.lora) // all rows train
    return;
  if (names.size() > most)
    value.object(fmt::format(
        "at most {} tokens train beside an adapter; name fewer, or set lora=none", most));
  if (recipe.run.init == runtime::Init::Random)
    value.object("init is random, and their rows start from a base's; set tokens.train=none");
  if (ids.size() == names.size())
    recipe.lora->tokens = ids;
  else
    recipe.namedTokens = names;
}

bool isForTask(const Value &value, const Recipe &recipe, Task task, bool isDefault) {
  const char *name = task == Task::Dpo ? "dpo" : task == Task::Grpo ? "grpo" : "distill";
  if (!isDefault && recipe.objective.task != task)
    value.object(fmt::format("task is not {0}; set task={0}, or leave the key out", name));
  return recipe.objective.task == task;
}

void readDpoMargin(Value &value, Recipe &recipe) {
  models::Preference &dpo = recipe.objective.preference;
  if (value.is("auto")) {
    dpo.margin = dpo.hasReference() ? 0 : 0.5;
    return;
  }
  dpo.margin = value.number(notNegative);
  if (dpo.hasReference())
    value.object("only SimPO has a margin; set dpo.loss=simpo, or leave the key out");
}

void readLabelSmoothing(Value &value, Recipe &recipe) {
  models::Preference &dpo = recipe.objective.preference;
  dpo.labelSmoothing = value.number(belowHalf);
  isForTask(value, recipe, Task::Dpo, dpo.labelSmoothing == 0);
  if (dpo.labelSmoothing != 0 && (dpo.loss == "hinge" || dpo.loss == "ipo"))
    value.object(fmt::format("dpo.loss={} has no labels to smooth; leave the key out", dpo.loss));
}

void readDpoReference(Value &value, Recipe &recipe) {
  if (value.is("start"))
    return;
  recipe.run.reference = value.path("a model's folder");
  isForTask(value, recipe, Task::Dpo, false);
  if (!recipe.objective.preference.hasReference())
    value.object("SimPO has no reference; leave the key out");
}

double defaultLearningRateFor(const Recipe &recipe) {
  Task task = recipe.objective.task;
  if (task == Task::Pretrain)
    return recipe.lora ? 3e-3 : 3e-4;
  if (task == Task::Sft || task == Task::Distill)
    return recipe.lora ? 1e-4 : 1e-5;
  return recipe.lora ? 1e-5 : 1e-6;
}

} // namespace lfc::recipe
