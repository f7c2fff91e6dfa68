#include "tools/lib/compiler/targets/Descriptions.h"

#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "tools/lib/compiler/targets/DescriptionKeys.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace lfc::targets {
namespace {

namespace fs = std::filesystem;
using codegen::Target;
using recipe::Node;

constexpr std::pair<const char *, const char *> shippedFiles[] = {
#include "tools/lib/compiler/targets/ShippedTargets.inc"
};

constexpr int mostLikes = 8;
constexpr uint64_t mostBytes = 1 << 20;

std::vector<std::string> namesOf(const std::vector<Target> &targets) {
  std::vector<std::string> names;
  std::ranges::transform(targets, std::back_inserter(names), &Target::name);
  return names;
}

std::optional<Target> find(const std::string &name, const std::vector<Target> &known,
                           const fs::path &folder, int likes);

/// One file's targets. What a level says holds for those under it, unless they say otherwise.
class DescriptionFile {
public:
  /// `like` may name one of `known`.
  DescriptionFile(std::string text, const fs::path &file, const std::vector<Target> &known,
                  int likes)
      : source(file) {
    Node root = recipe::parseYaml(std::move(text), source);
    if (root.kind != Node::Kind::Map)
      throw InputError("{}: a target description is a map of keys; docs/porting.md has one",
                       source);
    Settings settings;
    if (const Node *like = root.find("like")) {
      if (likes == mostLikes)
        throw InputError("{}: `like` leads on through more than {} files; do two name each other?",
                         placeOf(*like), mostLikes);
      std::optional<Target> base = find(like->text, known, file.parent_path(), likes + 1);
      if (!base)
        throw InputError("{}: like is {}, but must be a .yaml file or one of {}", placeOf(*like),
                         recipe::toYaml(*like), fmt::join(namesOf(known), ", "));
      settings = base->gpu->settings;
      std::erase_if(root.children, [](const Node &member) { return member.key == "like"; });
    }
    std::string name = file.stem();
    std::ranges::replace_if(name, [](unsigned char c) { return !isalnum(c) && c != '_'; }, '-');
    settings["name"] = {name};
    addLevel(root, std::move(settings), "", 0);
  }

  std::vector<Target> targets;

private:
  std::string placeOf(const Node &node) const { return fmt::format("{}:{}", source, node.line); }

  void set(Settings &settings, const std::string &key, const Node &node) const {
    if (node.kind == Node::Kind::Map && isSection(key)) {
      for (const Node &member : node.children)
        set(settings, key + "." + member.key, member);
      return;
    }
    std::vector<std::string> items =
        readKey(key, node, {placeOf(node), fs::absolute(source).parent_path()});
    std::erase_if(settings, [&](const auto &old) {
      return old.first == key || old.first.starts_with(key + ".");
    });
    if (!items.empty())
      settings[key] = std::move(items);
  }

  /// `depth` is 0 at the top, 1 for a chip and 2 for a card.
  void addLevel(const Node &level, Settings settings, const std::string &label, int depth) {
    const Node *below = nullptr;
    for (const Node &member : level.children) {
      bool isLevel = member.key == "chips" || member.key == "cards";
      if ((isLevel && (below || depth > (member.key == "chips" ? 0 : 1))) || member.key == "like" ||
          (member.key == "name" && depth > 0))
        throw InputError("{}: `{}` cannot stand here; `name`, `like` and `chips` go at the top, "
                         "and `cards` in a chip",
                         placeOf(member), member.key);
      if (isLevel)
        below = &member;
      else
        set(settings, member.key, member);
    }
    std::string name = settings.contains("name") ? settings["name"].front() : "gpu";
    if (depth > 0)
      name += ":" + label;
    else if (settings.contains("chip") && settings["chip"].front() != name)
      name += ":" + settings["chip"].front();
    if (std::ranges::count(targets, name, &Target::name) > 0)
      throw InputError("{}: `{}` names two chips or cards; rename one", placeOf(level), label);
    if (!below) {
      targets.push_back(
          {name, std::nullopt, describeGpu(settings, depth > 0 ? placeOf(level) : source)});
      return;
    }

    auto isMap = [](const Node &node) { return node.kind == Node::Kind::Map; };
    if (!isMap(*below) || below->children.empty() || !std::ranges::all_of(below->children, isMap))
      throw InputError("{}: {} must map each name to its keys, or to {{}}", placeOf(*below),
                       below->key);
    size_t first = targets.size();
    if (depth > 0)
      targets.push_back({name});
    for (const Node &child : below->children) {
      Settings own = settings;
      if (below->key == "chips")
        own["chip"] = readKey("chip", Node::scalar(child.key), {placeOf(child)});
      addLevel(child, std::move(own), child.key, below->key == "chips" ? 1 : 2);
    }
    if (depth > 0)
      targets[first].gpu = targets[first + 1].gpu;
  }

  std::string source;
};

std::optional<Target> find(const std::string &name, const std::vector<Target> &known,
                           const fs::path &folder, int likes) {
  std::optional<std::string> given = fileOf(name);
  if (!given) {
    auto found = std::ranges::find(known, name, &Target::name);
    return found == known.end() ? std::nullopt : std::optional(*found);
  }
  fs::path file = folder / *given;
  if (uint64_t bytes = InputFile(file).size(); bytes > mostBytes)
    throw InputError("{} has {} bytes, and a target description at most {}; is it the right file?",
                     file.string(), bytes, mostBytes);
  std::vector<Target> targets = DescriptionFile(readFile(file), file, known, likes).targets;
  std::string choice = name.substr(given->size());
  for (Target &target : targets)
    if (target.name.ends_with(choice))
      return target;
  throw InputError("{} has no chip or card called {}; it describes {}", file.string(),
                   choice.substr(1), fmt::join(namesOf(targets), ", "));
}

} // namespace

const std::vector<Target> &shippedGpus() {
  static const std::vector<Target> all = [] {
    std::vector<Target> targets;
    for (auto [file, text] : shippedFiles)
      std::ranges::copy(DescriptionFile(text, file, targets, 0).targets,
                        std::back_inserter(targets));
    return targets;
  }();
  return all;
}

std::optional<std::string> fileOf(std::string_view name) {
  for (std::string_view file : {name, name.substr(0, name.rfind(':'))})
    if (file.ends_with(".yaml") || file.ends_with(".yml"))
      return std::string(file);
  return std::nullopt;
}

std::optional<Target> findGpu(const std::string &name) { return find(name, shippedGpus(), "", 0); }

} // namespace lfc::targets
