#include "runtime/weights/Companions.h"

#include "runtime/support/File.h"
#include "runtime/support/Json.h"

#include <nlohmann/json.hpp>

#include <algorithm>

namespace fs = std::filesystem;
using nlohmann::json;

namespace lfc::runtime {
namespace {

using File = CompanionFiles::value_type;

constexpr const char *settingsFile = "tokenizer_config.json";
constexpr const char *defaultTemplate = "chat_template.jinja";

bool isTemplate(const File &file) {
  return file.first.starts_with("chat_template.") ||
         file.first.starts_with("additional_chat_templates/");
}

bool isSetting(const File &file) {
  return file.first == settingsFile || file.first == "special_tokens_map.json" ||
         file.first == "added_tokens.json";
}

bool isVocabulary(const File &file) {
  return !isTemplate(file) && !isSetting(file) && !file.first.ends_with("_config.json") &&
         !file.first.ends_with(".py");
}

/// Before templates had files, they were a key of the tokenizer's settings.
CompanionFiles templatesInSettings(const CompanionFiles &files) {
  auto file = files.find(settingsFile);
  json settings = file == files.end() ? json() : parseJson(file->second, settingsFile);
  json entry = settings.is_object() ? settings["chat_template"] : json();
  if (entry.is_string())
    return {{defaultTemplate, entry.get<std::string>()}};
  CompanionFiles found;
  for (json &item : entry)
    if (item.is_object() && item["name"].is_string() && item["template"].is_string()) {
      std::string name = fs::path(item["name"].get<std::string>()).filename();
      found[name == "default" ? defaultTemplate : "additional_chat_templates/" + name + ".jinja"] =
          item["template"];
    }
  return found;
}

CompanionFiles overlayCompanions(CompanionFiles base, CompanionFiles own) {
  // Copies of some of the base's files are no set of their own.
  auto replaces = [&](bool (*isOfKind)(const File &)) {
    return std::ranges::any_of(own, [&](const File &file) {
      auto other = base.find(file.first);
      return isOfKind(file) && (other == base.end() || other->second != file.second);
    });
  };
  bool hasSettings = own.contains(settingsFile);
  if (std::ranges::any_of(own, isTemplate)) {
    if (replaces(isTemplate))
      std::erase_if(base, isTemplate);
  } else if (hasSettings && replaces(isSetting)) {
    if (!templatesInSettings(own).empty())
      std::erase_if(base, isTemplate);
    else if (std::ranges::none_of(base, isTemplate))
      base.merge(templatesInSettings(base));
  }
  if (replaces(isVocabulary))
    std::erase_if(base, isVocabulary);
  if (hasSettings)
    std::erase_if(base, isSetting);
  own.merge(base);
  return own;
}

} // namespace

CompanionFiles readCompanionFiles(const fs::path &base, const fs::path &adapter) {
  CompanionFiles files = base.empty() ? CompanionFiles() : readCompanionFiles(base);
  return adapter.empty() ? files : overlayCompanions(files, readCompanionFiles(adapter));
}

void replaceTemplates(CompanionFiles &files, const std::string &source) {
  std::erase_if(files, isTemplate);
  files[defaultTemplate] = source;
}

void writeCompanionFiles(const fs::path &folder, const CompanionFiles &files) {
  for (const auto &[name, contents] : files) {
    fs::path file = folder / name;
    bool isNested = fs::path(name).has_parent_path();
    if (std::error_code ignored; isNested && !fs::exists(file.parent_path(), ignored))
      createFolder(file.parent_path());
    writeFile(file, contents);
    if (isNested)
      syncFolder(file.parent_path());
  }
}

} // namespace lfc::runtime
