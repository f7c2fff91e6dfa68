#include "runtime/weights/ModelFolder.h"

#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Json.h"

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

std::vector<Difference> compareConfigs(std::string_view config, const schema::Model &model) {
  json before = parseJson(config, "config.json");
  json after = parseJson(model.config()->string_view(), "config.json");
  std::set<std::string> keys;
  for (const json *each : {&before, &after})
    for (const auto &item : each->items())
      keys.insert(item.key());
  for (const char *key : recordKeys)
    keys.erase(key);
  if (const flatbuffers::String *text = model.equivalent_values())
    for (json all = parseJson(text->string_view(), "the artifact"); const auto &item : all.items())
      if (std::ranges::count(item.value(), before.value(item.key(), json())) > 0)
        keys.erase(item.key());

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
                      const schema::Model &model) {
  std::string list;
  for (const Difference &difference : compareConfigs(readModelConfig(folder, overrides), model))
    list += fmt::format("\n  {} is {}, but the artifact has {}", difference.key, difference.before,
                        difference.after);
  if (!list.empty())
    throw InputError("model: {} is not the config that the artifact was compiled for:{}\nName a "
                     "folder with that config, or compile for this one.",
                     (folder / "config.json").string(), list);
}

std::string configForType(std::string_view text, const char *type) {
  json config = parseJson(text, "config.json");
  config.erase("quantization_config");
  config["dtype"] = type;
  if (config.contains("torch_dtype")) // its name before transformers 5
    config["torch_dtype"] = type;
  return dumpJson(config, 2) + "\n";
}

std::string checkpointConfig(const schema::Model &model) {
  return configForType(
      (model.saved_config() ? model.saved_config() : model.config())->string_view(), "float32");
}

CompanionFiles readCompanionFiles(const fs::path &folder) {
  std::error_code error;
  fs::directory_iterator entries(folder, error);
  if (error)
    throw InputError("cannot list {}: {}", folder.string(), error.message());
  // A model that transformers lacks comes with the code that loads it.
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
