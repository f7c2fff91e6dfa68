#include "runtime/recipe/Readers.h"

#include "runtime/recipe/Scalars.h"
#include "runtime/support/Error.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <numeric>

namespace lfc::recipe {
namespace fs = std::filesystem;
namespace {

bool looksLikeHubName(std::string_view text) {
  auto allowed = [](unsigned char c) {
    return std::isalnum(c) || c == '-' || c == '_' || c == '.' || c == '/';
  };
  return std::isalnum(static_cast<unsigned char>(text.front())) && text.back() != '/' &&
         std::ranges::count(text, '/') <= 1 && std::ranges::all_of(text, allowed);
}

/// Shell completion gives one file of a pair of token files, which stands for their prefix.
/// A path that can only be a folder keeps a slash, which tells it from a prefix of the same name.
std::string readDataSet(Value &value, std::string_view needed) {
  if (value.is("random"))
    return "random";
  fs::path last = fs::path(value.expanded(needed)).filename();
  fs::path path = value.path(needed);
  if (last.empty() || last == "." || last == "..") {
    path /= "";
    value.replace(path.string());
    return path;
  }
  std::error_code ignored;
  if ((path.extension() == ".bin" || path.extension() == ".idx") &&
      path.string().find_first_of("*?") == std::string::npos &&
      !fs::exists(path.string() + ".idx", ignored))
    path.replace_extension();
  return path;
}

} // namespace

void readModelName(Value &value, fs::path &folder, std::optional<std::string> &hubName) {
  constexpr std::string_view needed = "a Hugging Face folder or a hub name";
  std::string text = value.expanded(needed);
  folder = value.locate(needed);
  std::error_code ignored;
  if (!fs::exists(folder, ignored) && looksLikeHubName(text))
    hubName = text;
  value.replace(hubName.value_or(folder));
}

void readModel(Value &value, Recipe &recipe) {
  readModelName(value, recipe.run.model, recipe.hubName);
}

PythonFunction readFunction(Value &value) {
  constexpr std::string_view needed = "FILE.py:NAME";
  const std::string text = value.path(needed);
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos || colon + 1 == text.size() ||
      !text.substr(0, colon).ends_with(".py"))
    value.refuse(needed);
  return {text.substr(0, colon), text.substr(colon + 1)};
}

void readLoss(Value &value, Recipe &recipe) {
  using models::Task;
  const Task task = recipe.objective.task;
  if (recipe.graph && (task == Task::Grpo || task == Task::Distill))
    throw InputError(
        "graph is set, but under grpo and distill lfc builds the model for several uses; "
        "leave the key out, and bring a changed model with trust_remote_code");
  if (value.is("none"))
    return;
  recipe.loss = readFunction(value);
  if (task != Task::Pretrain && task != Task::Sft)
    value.object("only pretrain and sft take a loss of their own; leave the key out");
  if (recipe.graph)
    value.object("a graph has its loss in it; leave either key out");
}

/// A description's file is a path like any other.
void readTarget(Value &value, Recipe &recipe) {
  constexpr std::string_view needed = "auto, cpu, or a target like cuda:sm_90";
  recipe.target = value.text(needed);
  if (recipe.target.find(".yaml") == std::string::npos &&
      recipe.target.find(".yml") == std::string::npos)
    return;
  std::string name = value.expanded(needed);
  std::string prefix = name.starts_with("emulated:") ? "emulated:" : "";
  value.replace(name.substr(prefix.size()));
  recipe.target = prefix + value.locate(needed).string();
  value.replace(recipe.target);
}

void readFp8Scaling(Value &value, Recipe &recipe) {
  recipe.fp8Scaling = value.oneOf({"block", "tensor"});
  if (recipe.fp8Scaling != "block" && recipe.precision != "fp8")
    value.object(
        fmt::format("precision is {}; set precision=fp8, or leave the key out", recipe.precision));
}

void readOffload(Value &value, Recipe &recipe) {
  if (value.is("none") || value.means("[]"))
    return;
  auto add = [&](Value &item) {
    bool isOptimizer = item.oneOf({"optimizer", "activations"}) == "optimizer";
    (isOptimizer ? recipe.offload.optimizer : recipe.offload.activations) = true;
  };
  if (value.kind() != Node::Kind::List)
    return add(value);
  for (Value &item : value.items("a list"))
    add(item);
}

/// One of the four factors of the count of ranks.
void readDegree(Value &value, Recipe &recipe, int64_t Parallelism::*degree) {
  recipe.parallel.*degree = value.integer(1, maxRanks);
  if (recipe.parallel.ranks() > maxRanks)
    value.object(fmt::format("dp x tp x pp x cp then comes to {} ranks or more, and {} is the most",
                             recipe.parallel.ranks(), maxRanks));
}

void readLayers(Value &value, Recipe &recipe) {
  if (value.is("auto"))
    return;
  for (Value &count : value.items("the count of layers of each stage, such as [3, 4, 4, 1]"))
    recipe.parallel.layers.push_back(count.integer(0, maxSize));
}

void readDevices(Value &value, Recipe &recipe) {
  if (value.is("auto"))
    return;
  recipe.devices = value.integer(1, maxRanks);
  if (!recipe.choosesLayout && recipe.devices != recipe.parallel.ranks())
    value.object(fmt::format("`parallel` comes to {}; set parallel=auto to have a layout chosen, "
                             "or leave devices out",
                             recipe.parallel.ranks()));
}

void readGlobalBatchSize(Value &value, Recipe &recipe) {
  const int64_t group = recipe.objective.rollouts.generations;
  if (recipe.choosesLayout && value.is("auto"))
    return; // it depends on the devices
  // Where the layout is open, any size of micro-batch will do.
  int64_t unit =
      std::lcm(recipe.choosesLayout ? 1 : recipe.microBatchSize * recipe.parallel.dp, group);
  std::string rule =
      fmt::format("must be a multiple of micro_batch_size ({})", recipe.microBatchSize);
  if (recipe.parallel.dp > 1)
    rule += fmt::format(" x parallel.dp ({})", recipe.parallel.dp);
  if (group > 1)
    rule += fmt::format(", and of grpo.generations ({})", group);
  if (unit > maxSize)
    value.object(fmt::format("{}, and at most {}; lower either", rule, maxSize));
  recipe.globalBatchSize =
      value.is("auto") ? (8 + unit - 1) / unit * unit : value.integer(1, maxSize);
  int64_t below = recipe.globalBatchSize / unit * unit;
  if (below == 0)
    value.object(fmt::format("{}, such as {}", rule, unit));
  if (below != recipe.globalBatchSize)
    value.object(fmt::format("{}, such as {} or {}", rule, below, below + unit));
}

void readDataPath(Value &value, Recipe &recipe) {
  constexpr std::string_view needed =
      "a path, a list of paths, or a blend [{path: ..., weight: ...}, ...]";
  auto &paths = recipe.run.data.paths;
  if (value.kind() != Node::Kind::List) {
    paths.push_back({readDataSet(value, needed)});
    return;
  }
  for (double total = 0; Value &item : value.items(needed)) {
    if (paths.empty())
      recipe.run.data.blendsBySize = item.kind() != Node::Kind::Map;
    if (recipe.run.data.blendsBySize) {
      paths.push_back({readDataSet(item, "a path, as the first of this list is")});
      continue;
    }
    std::vector<Value> members = item.members({"path", "weight"});
    paths.push_back({readDataSet(members[0], "a path"), members[1].number(positive)});
    if (total += paths.back().weight; !std::isfinite(total))
      value.object("the sum of its weights must be finite; scale them down");
  }
}

void readValidation(Value &value, Recipe &recipe) {
  constexpr std::string_view needed = "a path, or a share between 0 and 1 such as 0.01 or 1%";
  if (value.is("none"))
    return;
  std::string_view text = value.text(needed);
  bool percent = text.ends_with('%');
  auto number = parseNumber(text.substr(0, text.size() - percent));
  if (!number) {
    recipe.run.data.validationPath = readDataSet(value, needed);
    return;
  }
  double share = percent ? *number / 100 : *number;
  if (share <= 0 || share >= 1)
    value.refuse(needed);
  recipe.run.data.validationShare = share;
}

void readBetas(Value &value, Recipe &recipe) {
  constexpr std::string_view needed = "two numbers, such as [0.9, 0.95]";
  std::vector<Value> betas = value.items(needed);
  if (betas.size() != 2)
    value.refuse(needed);
  recipe.run.optimizer.beta1 = betas[0].number(belowOne);
  recipe.run.optimizer.beta2 = betas[1].number(belowOne);
}

void readTimeout(Value &value, Recipe &recipe) {
  if (value.is("none"))
    return;
  recipe.run.timeoutSeconds = value.seconds();
  if (recipe.run.timeoutSeconds < 1 || recipe.run.timeoutSeconds > 30 * 86400)
    value.refuse("a time from 1s to 30d");
}

void readCheckpointEvery(Value &value, Recipe &recipe) {
  constexpr std::string_view needed = "a count of steps, or a time such as 30m";
  runtime::CheckpointOptions &checkpoint = recipe.run.checkpoint;
  checkpoint.everySeconds.reset();
  if (value.is("never"))
    return;
  if (parseCount(value.text(needed)))
    checkpoint.everySteps = value.integer(1);
  else if (parseDuration(value.text(needed)))
    checkpoint.everySeconds = value.seconds();
  else
    value.refuse(needed);
}

} // namespace lfc::recipe
