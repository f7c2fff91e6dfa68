#include "runtime/recipe/Recipe.h"

#include "runtime/recipe/Keys.h"
#include "runtime/recipe/Readers.h"
#include "runtime/recipe/Scalars.h"
#include "runtime/support/Error.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>

namespace lfc::recipe {
namespace fs = std::filesystem;
namespace {

constexpr size_t maxFileBytes = 1 << 22;

/// Reads from pipes too, as in `lfc train <(make-recipe)`.
std::string readRecipeFile(const fs::path &file) {
  std::ifstream stream(file, std::ios::binary);
  std::string text(maxFileBytes, '\0');
  stream.read(text.data(), std::streamsize(text.size()));
  if (stream.good())
    throw InputError("{}: too large for a recipe, which is a short YAML file", file.string());
  if (!stream.eof() || stream.bad())
    throw InputError("cannot read the recipe {}: {}", file.string(), std::strerror(errno));
  text.resize(stream.gcount());
  return text;
}

/// The keys whose value is a map of free names, which layers add to.
constexpr std::array<std::string_view, 4> openMaps = {"model_overrides", "lora", "data.fields",
                                                      "data.template_arguments"};

bool isOpenMap(std::string_view name) { return std::ranges::count(openMaps, name) > 0; }

/// Where the name of the open map ends that `name` lies in; npos if there is none.
size_t endOfOpenMap(std::string_view name) {
  for (std::string_view map : openMaps)
    if (name.starts_with(map) && name.substr(map.size()).starts_with('.'))
      return map.size();
  return std::string::npos;
}

Node mapOf(const std::string &key, Node member) {
  member.key = key;
  return {.kind = Node::Kind::Map, .children = {std::move(member)}};
}

} // namespace

std::map<std::string, std::string> describe(const models::Balancing &balancing) {
  const auto &[balanceLoss, zLoss, biasUpdateRate, orthogonalityLoss, capacityFactor, mtpLoss] =
      balancing;
  auto text = [](std::optional<double> value) {
    return value ? fmt::format("{}", *value) : "auto";
  };
  return {{"moe.balance_loss", text(balanceLoss)},
          {"moe.z_loss", text(zLoss)},
          {"moe.bias_update_rate", text(biasUpdateRate)},
          {"moe.orthogonality_loss", text(orthogonalityLoss)},
          {"moe.capacity_factor", capacityFactor == 0 ? "none" : text(capacityFactor)},
          {"moe.mtp_loss", text(mtpLoss)}};
}

void findLocalModel(Recipe &recipe) {
  if (recipe.teacherHubName)
    throw InputError(
        "distill.teacher is {}, which is no folder here, and lfc-run downloads nothing; "
        "add distill.teacher=FOLDER, or gather everything with `lfc train --stage DIR`",
        *recipe.teacherHubName);
  if (!recipe.hubName)
    return;
  if (recipe.needsWeights())
    throw InputError("model is {}, which is no folder here, and lfc-run downloads nothing; add "
                     "model=FOLDER, or gather everything with `lfc train --stage DIR`",
                     *recipe.hubName);
  recipe.run.model.clear();
}

Settings::Settings(const std::string &name) {
  for (const Key &key : allKeys())
    if (!key.defaultValue.empty())
      useDefault(key);
  values["output"] = {literalPath("runs/" + name), {"defaults"}};
}

void Settings::useDefault(const Key &key) {
  std::string text(key.defaultValue);
  bool isPlain = !text.starts_with('[') && !text.starts_with('{');
  values[std::string(key.name)] = {isPlain ? Node::scalar(text) : parseYaml(text, "defaults"),
                                   {"defaults"}};
}

void Settings::forget(std::string_view key) { useDefault(*findKey(key)); }

void Settings::forgetLayout() {
  for (const Key &key : allKeys())
    if ((key.name.starts_with("parallel.") || (key.name == "devices" && !autoLayer)) &&
        values.find(key.name)->second.layer < layer)
      useDefault(key);
}

void Settings::addFile(const fs::path &file) {
  std::string text = readRecipeFile(file);
  addDocument(text, file,
              fs::is_regular_file(file) ? fs::absolute(file).parent_path() : fs::current_path());
}

void Settings::addText(const std::string &yaml, const std::string &source) {
  addDocument(yaml, source, {});
}

void Settings::addDocument(const std::string &yaml, const std::string &source,
                           const fs::path &folder) {
  Node root = parseYaml(yaml, source);
  if (root.kind != Node::Kind::Map && root.kind != Node::Kind::Null)
    throw InputError("{}: not a recipe, which is YAML with lines such as `model: NAME`", source);
  ++layer;
  for (const Node &member : root.children)
    add(member.key, member, {source, folder}, true);
}

void Settings::addArguments(const std::vector<std::string> &arguments) {
  ++layer;
  for (const std::string &argument : arguments) {
    size_t equals = argument.find('=');
    if (equals == std::string::npos || equals == 0)
      throw InputError("`{}` is not a setting; write KEY=VALUE with no spaces around the =, as in "
                       "optimizer.lr=1e-4",
                       argument);
    std::string text = argument.substr(equals + 1);
    Node value = parseYaml(text, argument);
    // Nobody writes a comment in an argument, but a folder may be called `try #2`.
    if (value.kind == Node::Kind::Scalar && !value.quoted && text.find(" #") != std::string::npos)
      value.text = text;
    add(argument.substr(0, equals), value, {"command line", fs::current_path()}, false);
  }
}

void Settings::add(const std::string &name, const Node &node, const Origin &origin, bool inFile) {
  Origin here = origin;
  if (inFile)
    here.place += fmt::format(":{}", node.line);

  size_t dot = endOfOpenMap(name);
  if (const Key *key = findKey(name)) {
    // A member of an open map may be a key of its own.
    Node rest = node;
    std::erase_if(rest.children, [&](const Node &member) {
      bool isKey = findKey(name + '.' + member.key) != nullptr;
      if (isKey)
        add(name + '.' + member.key, member, origin, inFile);
      return isKey;
    });
    store(*key, rest, here, inFile);
  } else if (dot != std::string::npos) {
    if (size_t deeper = name.find('.', dot + 1); deeper != std::string::npos)
      throw InputError("{}: cannot set {} alone; give the whole of {} as {{KEY: VALUE, ...}}",
                       here.place, name, name.substr(0, deeper));
    store(*findKey(name.substr(0, dot)), mapOf(name.substr(dot + 1), node), here, inFile);
  } else if (!isSection(name)) {
    throw InputError("{}: {}", here.place, explainUnknownKey(name));
  } else if (node.kind == Node::Kind::Map) {
    for (const Node &member : node.children)
      add(name + '.' + member.key, member, origin, inFile);
  } else if (bool isAuto = equalsIgnoringCase(node.text, "auto");
             name == "parallel" && (isAuto || equalsIgnoringCase(node.text, "none"))) {
    if (artifact)
      throw InputError("{}: parallel was fixed when {} was compiled; to change it, compile again "
                       "with lfc",
                       here.place, *artifact);
    autoLayer = isAuto ? std::optional(layer) : std::nullopt;
    forgetLayout();
  } else if (name == "from") {
    add("from.checkpoint", node, origin, inFile);
  } else if (node.kind != Node::Kind::Null || !inFile) {
    const Key &first = *std::ranges::find_if(
        allKeys(), [&](const Key &member) { return member.name.starts_with(name + '.'); });
    throw InputError("{}: {} is {}, but must be {}a map of keys such as {}", here.place, name,
                     recipe::toYaml(node), name == "parallel" ? "auto, none or " : "", first.name);
  }
}

void Settings::store(const Key &key, const Node &node, const Origin &origin, bool inFile) {
  if (artifact && key.phase == Phase::Compile)
    throw InputError("{}: {} was fixed when {} was compiled; to change it, compile again with lfc",
                     origin.place, key.name, *artifact);

  if (key.name == "steps" || key.name == "epochs") {
    auto other = values.find(key.name == "steps" ? "epochs" : "steps");
    if (other != values.end() && other->second.layer == layer)
      throw InputError("{}: both steps and epochs are set; keep one of the two", origin.place);
    if (other != values.end())
      values.erase(other);
  }

  Setting &setting = values[std::string(key.name)];
  bool repeated = inFile && setting.layer == layer;
  if (isOpenMap(key.name) && setting.node.kind == Node::Kind::Map &&
      (node.kind == Node::Kind::Map || node.kind == Node::Kind::Null)) {
    Node merged = setting.node;
    for (const Node &member : node.children) {
      std::erase_if(merged.children, [&](const Node &old) { return old.key == member.key; });
      merged.children.push_back(member);
    }
    setting = {merged, origin, layer};
  } else if (repeated) {
    throw InputError("{}: {} is already set at {}; keep one of the two", origin.place, key.name,
                     setting.origin.place);
  } else {
    setting = {node, origin, layer};
  }
}

void Settings::set(const std::string &key, Node node) {
  Setting &setting = values.at(key);
  setting.node = std::move(node);
  setting.origin.folder.clear();
}

Settings::Resolved Settings::resolve(Recipe &recipe) const {
  for (const char *name : {"from.optimizer", "from.data"})
    if (values.at(name).layer > values.at("from.checkpoint").layer &&
        written("from.checkpoint").text == "none")
      throw InputError("{}: {} is set, but there is no from.checkpoint to start from",
                       values.at(name).origin.place, name);

  recipe.choosesLayout = choosesLayout();
  Resolved resolved;
  for (const Key &key : allKeys()) {
    auto found = values.find(key.name);
    if (found == values.end())
      continue;
    Node node = found->second.node;
    Value value(std::string(key.name), node, found->second.origin);
    key.read(value, recipe);
    resolved.emplace_back(&key, std::move(node));
  }
  return resolved;
}

Recipe Settings::read() const {
  Recipe recipe;
  resolve(recipe);
  if (!recipe.run.optimizer.lr)
    recipe.run.optimizer.lr = defaultLearningRateFor(recipe);
  recipe.run.expertKeys = describe(recipe.balancing);
  recipe.run.recipe = toYaml();
  return recipe;
}

std::string Settings::toYaml(std::optional<Phase> only) const {
  Recipe scratch;
  std::string yaml;
  std::string_view section;
  for (const auto &[key, node] : resolve(scratch)) {
    if (only && key->phase != *only)
      continue;
    std::string_view name = key->name;
    if (size_t dot = name.find('.');
        dot != std::string_view::npos && !isOpenMap(name.substr(0, dot))) {
      if (section != name.substr(0, dot))
        yaml += fmt::format("{}:\n", section = name.substr(0, dot));
      yaml += "  ";
      name.remove_prefix(dot + 1);
    }
    yaml += fmt::format("{}: {}\n", name, recipe::toYaml(node));
  }
  return yaml;
}

std::vector<std::string> Settings::runArguments() const {
  Recipe scratch;
  std::vector<std::string> arguments;
  for (const auto &[key, node] : resolve(scratch))
    if (key->phase == Phase::Run)
      arguments.push_back(fmt::format("{}={}", key->name, recipe::toYaml(node)));
  return arguments;
}

} // namespace lfc::recipe
