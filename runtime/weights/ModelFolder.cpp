#include "runtime/weights/ModelFolder.h"

#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Json.h"
#include "runtime/support/PublishedConfig.h"

#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <set>

namespace fs = std::filesystem;
using nlohmann::json;

namespace lfc::runtime {
namespace {

constexpr std::array recordKeys = {"_name_or_path", "_commit_hash",       "architectures",
                                   "dtype",         "torch_dtype",        "transformers_version",
                                   "use_cache",     "quantization_config"};

constexpr std::array companionPatterns = {"tokenizer*.json",
                                          "tokenizer.model*",
                                          "tokenization_*.py",
                                          "spiece.model",
                                          "*.tiktoken",
                                          "vocab.json",
                                          "vocab.txt",
                                          "merges.txt",
                                          "added_tokens.json",
                                          "chat_template.*",
                                          "generation_config.json",
                                          "*processor_config.json",
                                          "special_tokens_map.json"};

std::string describe(const json &config, const std::string &key) {
  return config.contains(key) ? dumpJson(config[key]) : "absent";
}

} // namespace

std::vector<Difference> compareConfigs(std::string_view beforeText, std::string_view afterText) {
  json before = parseJson(beforeText, "config.json"), after = parseJson(afterText, "config.json");
  // An uncorrected config was trained as it reads, which the later one may have chosen to keep.
  if (const char *chosen = "hidden_activation"; before.is_object() && after.contains(chosen) &&
                                                before.value(chosen, json()).is_null() &&
                                                before.value("hidden_act", json()) == after[chosen])
    before[chosen] = after[chosen];
  correctConfig(before);
  correctConfig(after);
  std::set<std::string> keys;
  for (const json *config : {&before, &after})
    for (const auto &item : config->items())
      keys.insert(item.key());
  for (const char *key : recordKeys)
    keys.erase(key);
  for (const char *key : familyVariantKeys)
    if (!before.contains(key))
      keys.erase(key);

  std::vector<Difference> differences;
  for (const std::string &key : keys) {
    Difference difference{key, describe(before, key), describe(after, key)};
    // As values 1 equals 1.0, and as text NaN equals NaN.
    bool equalValues = before.contains(key) && after.contains(key) && before[key] == after[key];
    if (!equalValues && difference.before != difference.after)
      differences.push_back(std::move(difference));
  }
  return differences;
}

void checkModelConfig(const fs::path &folder, std::string_view overrides,
                      std::string_view compiled) {
  std::string list;
  for (const Difference &difference : compareConfigs(compiled, readModelConfig(folder, overrides)))
    list += fmt::format("\n  {} is {}, but the artifact has {}", difference.key, difference.after,
                        difference.before);
  if (!list.empty())
    throw InputError("model: {} is not the config that the artifact was compiled for:{}\nName a "
                     "folder with that config, or compile for this one.",
                     (folder / "config.json").string(), list);
}

std::string configForType(std::string_view text, const char *type) {
  json config = parseJson(text, "config.json");
  correctConfig(config);
  config.erase("quantization_config");
  config["dtype"] = type;
  if (config.contains("torch_dtype")) // its name before transformers 5
    config["torch_dtype"] = type;
  return dumpJson(config, 2) + "\n";
}

bool isClassifierFolder(const fs::path &folder) {
  json names = readJsonObject(folder / "config.json")["architectures"];
  return std::ranges::any_of(names, [](const json &name) {
    return name.is_string() && name.get<std::string>().ends_with("ForSequenceClassification");
  });
}

std::string configForReward(std::string_view text) {
  json config = parseJson(text, "config.json");
  std::string family;
  if (const json &names = config["architectures"];
      names.is_array() && !names.empty() && names[0].is_string())
    family = names[0];
  for (const char *head : {"ForCausalLM", "LMHeadModel", "ForSequenceClassification"})
    family.resize(std::min(family.size(), family.find(head)));
  config["architectures"] = {family + "ForSequenceClassification"};
  config.erase("num_labels");
  if (config["id2label"].size() != 1) {
    config["id2label"] = {{"0", "LABEL_0"}};
    config["label2id"] = {{"LABEL_0", 0}};
  }
  return dumpJson(config);
}

CompanionFiles readCompanionFiles(const fs::path &folder) {
  std::error_code error;
  fs::directory_iterator entries(folder, error);
  if (error)
    throw InputError("cannot list {}: {}", folder.string(), error.message());
  // A model that transformers lacks comes with the code that loads it. lfc never runs that.
  bool hasCode =
      isFile(folder / "config.json") && readJsonObject(folder / "config.json").contains("auto_map");
  CompanionFiles files;
  for (const fs::directory_entry &entry : entries) {
    std::string name = entry.path().filename();
    auto matches = [&](const char *pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; };
    if (std::ranges::any_of(companionPatterns, matches) || (hasCode && matches("*.py")))
      files[name] = readFile(entry.path());
  }
  for (const fs::path &file : fs::directory_iterator(folder / "additional_chat_templates", error))
    if (file.extension() == ".jinja")
      files[file.lexically_relative(folder)] = readFile(file);
  return files;
}

} // namespace lfc::runtime
