// Which files of a folder are a set's data: a downloaded data set also has a card and other splits.

#include "runtime/recipe/Node.h"
#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "tools/lfc/Data.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <set>

namespace lfc::driver {
using recipe::Node;
namespace {

/// Relative to the folder.
using Files = std::vector<fs::path>;
/// By the split's name.
using Splits = std::map<std::string, Files>;

enum class Role { None, Train, Validation, Test };

bool matches(const fs::path &name, std::initializer_list<const char *> patterns) {
  return std::ranges::any_of(patterns, [&](const char *pattern) {
    return fnmatch(pattern, name.c_str(), FNM_CASEFOLD | FNM_EXTMATCH) == 0;
  });
}

/// The words are those of Hugging Face's datasets.
Role roleOfWord(const fs::path &word) {
  if (matches(word, {"train", "training"}))
    return Role::Train;
  if (matches(word, {"validation", "valid", "val", "dev"}))
    return Role::Validation;
  return matches(word, {"test", "testing", "eval", "evaluation"}) ? Role::Test : Role::None;
}

/// The last such word of the outermost name that has one: `train/eval_tasks.json` is for training,
/// and `self_training_test.json` is not.
Role roleOf(const fs::path &file) {
  Role role = Role::None;
  for (const fs::path &part : file) {
    std::string word;
    for (char letter : part.string() + '.')
      if (std::isalpha(static_cast<unsigned char>(letter)))
        word += letter;
      else if (Role found = roleOfWord(std::exchange(word, {})); found != Role::None)
        role = found;
    if (role != Role::None)
      break;
  }
  return role;
}

bool isCard(const fs::path &file) {
  return matches(file.filename(), {"readme?(*.md|.txt)", "@(licen[cs]e|notice)?(.md|.txt)"});
}

/// What datasets and Spark write beside the data.
bool isBookkeeping(const fs::path &folder, const fs::path &file) {
  bool isSaved = isFile(folder / file.parent_path() / "dataset_info.json");
  return matches(file.filename(), {"dataset_@(info|infos|dict).json", "_SUCCESS"}) ||
         (isSaved && matches(file.filename(), {"state.json", "cache-*.arrow", "*.lock"}));
}

/// By its ending, or by a shard's number.
bool holdsRecords(const fs::path &file) {
  return matches(file.filename(), {"*.@(json|jsonl|ndjson|csv|tsv|parquet|arrow)?([-_.]*)",
                                   "*[0-9]-of-[0-9]*", "@(part|shard|chunk)[-_][0-9]*"});
}

/// A loading script, or the pictures that the card or the records refer to.
bool accompaniesRecords(const fs::path &file) {
  return matches(file.filename(),
                 {"*.@(py|ipynb|sh|yaml|yml|cff|pdf|png|jpg|jpeg|gif|webp|bmp|tif|tiff|svg)"});
}

/// The YAML at the top of README.md, if it has any.
std::optional<Node> readCard(const fs::path &folder) {
  fs::path file = folder / "README.md";
  std::string text = isFile(file) ? readFile(file) : "";
  size_t end = text.find("\n---");
  if (!text.starts_with("---") || end == std::string::npos)
    return std::nullopt;
  try {
    return recipe::parseYaml(text.substr(0, end + 1), file);
  } catch (const InputError &) { // Markdown may also open with a rule
    return std::nullopt;
  }
}

std::span<const Node> itemsOf(const Node *node) {
  if (!node)
    return {};
  return node->kind == Node::Kind::List ? std::span(node->children) : std::span(node, 1);
}

std::string textOf(const Node &map, std::string_view key) {
  const Node *member = map.find(key);
  return member ? member->text : "";
}

Files matching(const Files &files, std::span<const Node> patterns) {
  Files found;
  std::ranges::copy_if(files, std::back_inserter(found), [&](const fs::path &file) {
    return std::ranges::any_of(patterns, [&](const Node &item) {
      std::string pattern = fs::path(item.text).lexically_normal();
      size_t anyDepth = pattern.find("**/");
      if (anyDepth != std::string::npos)
        pattern.erase(anyDepth + 1, 2);
      int flags = item.text.find("**") == std::string::npos ? FNM_PATHNAME : 0;
      return fnmatch(pattern.c_str(), file.c_str(), flags) == 0;
    });
  });
  return found;
}

Splits splitsOfConfig(const Node &config, const Files &files) {
  Splits splits;
  for (const Node &entry : itemsOf(config.find("data_files"))) {
    bool isNamed = entry.kind == Node::Kind::Map;
    std::ranges::copy(matching(files, itemsOf(isNamed ? entry.find("path") : &entry)),
                      std::back_inserter(splits[isNamed ? textOf(entry, "split") : "train"]));
  }
  std::erase_if(splits, [](const auto &split) { return split.second.empty(); });
  return splits;
}

/// Those of the card's default subset, or of the only one that was downloaded.
Splits splitsOfCard(const DataSet &set, const Node &card, const Files &files) {
  std::map<std::string, Splits> subsets;
  for (const Node &config : itemsOf(card.find("configs"))) {
    Splits splits = splitsOfConfig(config, files);
    std::string name = textOf(config, "config_name");
    if (splits.empty())
      continue;
    if (name == "default" || matches(textOf(config, "default"), {"true"}))
      return splits;
    subsets[name] = std::move(splits);
  }
  if (subsets.size() > 1)
    throw InputError("{}: the card of {} lists {} subsets, such as {} and {}, and no default; name "
                     "the folder or the files of one, such as {}",
                     set.key, set.path, subsets.size(), subsets.begin()->first,
                     subsets.rbegin()->first,
                     (set.path / subsets.begin()->second.rbegin()->second.front()).string());
  return subsets.empty() ? Splits() : subsets.begin()->second;
}

/// The hub's `train_sft-00000-of-00003` is a split of its own. Files with no role come under "".
Splits splitsOfNames(const Files &files) {
  constexpr std::array names = {"", "train", "validation", "test"};
  Splits splits;
  for (const fs::path &file : files) {
    std::string name = file.filename(), start = name.substr(0, name.find('-'));
    bool isHubs = matches(name, {"train_+([a-z_])-+([0-9])-of-*"}) && roleOf(file) == Role::Train;
    splits[isHubs ? start : names.at(static_cast<size_t>(roleOf(file)))].push_back(file);
  }
  return splits;
}

/// Books and source code have "train" and "test" in their names by chance. So plain text has splits
/// only if all its names do, or if it has a `train.txt` or `train/`.
bool textHasSplits(const Files &files) {
  std::set<Role> roles;
  bool hasPlainTrain = false;
  for (const fs::path &file : files) {
    roles.insert(roleOf(file));
    hasPlainTrain |= matches(*file.begin(), {"train?(ing)?(.txt)?(.gz|.zst|.xz|.bz2)"});
  }
  return roles.contains(Role::Train) && (hasPlainTrain || !roles.contains(Role::None));
}

/// The word begins or ends a name, unlike that of `model_training_tips.jsonl`.
bool isPlainlyForTraining(const fs::path &file) {
  return std::ranges::any_of(file, [](const fs::path &part) {
    return matches(part, {"train*", "*train?(ing)?(.*|?([-_])[0-9]*)"});
  });
}

Files pick(const DataSet &set, Splits splits) {
  std::vector<Role> wanted = {Role::Train, Role::None};
  if (set.key == "data.validation")
    wanted.insert(wanted.begin(), {Role::Validation, Role::Test});
  for (Role role : wanted) {
    std::vector<std::string> names;
    for (const auto &[name, files] : splits)
      if (roleOf(name) == role)
        names.push_back(name);
    if (role == Role::Train && splits.contains("train"))
      return splits["train"];
    if (names.size() == 1)
      return splits[names.front()];
    if (names.size() > 1)
      throw InputError("{}: {} has the splits {}; name the files of one with a glob, such as '{}'",
                       set.key, set.path, fmt::join(names, ", "),
                       (set.path / splits[names[0]][0].parent_path() / (names[0] + "*")).string());
  }
  fs::path first = set.path / splits.begin()->second.front();
  throw InputError("{}: {} has no train split, only files such as {}; to train on them all the "
                   "same, name them with a glob, such as '{}'",
                   set.key, set.path, first.filename().string(),
                   (first.parent_path() / "*").string());
}

Files chooseInFolder(const DataSet &set, Files files) {
  std::optional<Node> card = readCard(set.path);
  std::erase_if(files, [&](const fs::path &file) { return isBookkeeping(set.path, file); });
  Files data = files;
  std::erase_if(data, isCard);
  if (Splits splits = card ? splitsOfCard(set, *card, data) : Splits(); !splits.empty())
    return pick(set, std::move(splits));

  Files records, texts;
  std::ranges::partition_copy(data, std::back_inserter(records), std::back_inserter(texts),
                              holdsRecords);
  if (!records.empty())
    std::erase_if(texts, accompaniesRecords);
  if (textHasSplits(texts))
    std::ranges::copy(std::exchange(texts, {}), std::back_inserter(records));
  if (records.empty())
    return card || fs::exists(fs::path(set.path) / ".cache/huggingface") ? data : files;

  Splits splits = splitsOfNames(records);
  // Beside a train split and a held-out one, plain text is only about them.
  if ((splits.contains("validation") || splits.contains("test")) &&
      std::ranges::any_of(records,
                          [](const fs::path &file) { return roleOf(file) == Role::Train; }))
    texts.clear();
  if (splits.size() > 2 && splits.contains("") && splits.contains("train") &&
      std::ranges::none_of(splits["train"], isPlainlyForTraining))
    throw InputError("{}: in {}, {} may be the train split, or have such a word by chance, as {} "
                     "has none; name the files with a glob, such as '{}'",
                     set.key, set.path, splits["train"].front().string(),
                     splits[""].front().string(), (fs::path(set.path) / "*").string());
  // With nothing held out, `train.jsonl` beside `more.jsonl` is one set.
  if (splits.size() != 2 || !splits.contains("train") || !splits.contains(""))
    records = pick(set, splits);
  records.insert(records.end(), texts.begin(), texts.end());
  return records;
}

void noteMixedSplits(const DataSet &set) {
  auto has = [&](Role role) {
    return std::ranges::any_of(
        set.files, [&](const fs::path &file) { return roleOf(file.filename()) == role; });
  };
  if (has(Role::Train) && (has(Role::Test) || has(Role::Validation)))
    fmt::print(stderr,
               "note: {} matches a validation or test split too; name the folder to take only the "
               "train split\n",
               set.path);
}

} // namespace

std::vector<fs::path> chooseSplit(const DataSet &set, bool mustBeHeldOut) {
  if (!fs::is_directory(set.path)) {
    noteMixedSplits(set);
    return set.files;
  }
  Files all, leftOut, chosen;
  for (const fs::path &file : set.files)
    all.push_back(file.lexically_relative(set.path));
  Files split = chooseInFolder(set, all);
  DataSet trained = set;
  trained.key = "data.path";
  if (mustBeHeldOut && split == chooseInFolder(trained, all))
    throw InputError("{}: {} is trained on, and has no validation or test split; give a share to "
                     "hold out, such as 0.05, or name other files",
                     set.key, set.path);
  std::set<fs::path> taken(split.begin(), split.end());
  for (const fs::path &file : all)
    if (taken.contains(file))
      chosen.push_back(set.path / file);
    else
      leftOut.push_back(file);
  if (chosen.empty())
    throw InputError("{}: the folder {} holds no data; if its files are, name them with a glob",
                     set.key, set.path);
  if (!leftOut.empty()) {
    std::vector<std::string> named(leftOut.begin(),
                                   leftOut.begin() + std::min<ptrdiff_t>(std::ssize(leftOut), 5));
    fmt::print(stderr, "{} takes {} of the {} files in {}, and leaves out {}{}\n", set.key,
               chosen.size(), all.size(), set.path, fmt::join(named, ", "),
               named.size() < leftOut.size() ? " and more" : "");
  }
  return chosen;
}

} // namespace lfc::driver
