#include "tools/lfc/TokenCache.h"

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/data/Samples.h"
#include "runtime/support/Json.h"
#include "tools/lfc/Tokenizer.h"

#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include <algorithm>

namespace lfc::driver {
namespace {

/// What format 2 hashed of a model's folder. It must not follow later changes to that set.
constexpr const char *hashedFiles =
    "@(tokenizer*.json|tokenizer.model*|tokenization_*.py|spiece.model|*.tiktoken|vocab.json|"
    "vocab.txt|merges.txt|added_tokens.json|chat_template.*|generation_config.json|"
    "*processor_config.json|special_tokens_map.json)";

std::string nameInFormat2(const DataSet &set, const json &settings,
                          const std::optional<fs::path> &chatTemplate, const fs::path &modelFolder,
                          bool withNamedTemplates) {
  json config = readJsonObject(modelFolder / "config.json");
  std::map<std::string, std::string> files;
  for (const fs::path &file : fs::directory_iterator(modelFolder))
    if (fnmatch(hashedFiles, file.filename().c_str(), FNM_EXTMATCH) == 0 ||
        (config.contains("auto_map") && file.extension() == ".py"))
      files[file.filename()] = readFile(file);
  files["config.json"] = dumpJson({config["eos_token_id"], config["model_type"]});
  if (std::error_code ignored; withNamedTemplates)
    for (const fs::path &file :
         fs::directory_iterator(modelFolder / "additional_chat_templates", ignored))
      files["additional " + file.filename().string()] = readFile(file);
  if (chatTemplate)
    files["data.template"] = readFile(*chatTemplate);

  CacheKey key;
  key.add("tokens 2");
  key.add(dumpJson(settings));
  addFiles(key, files);
  for (const fs::path &file : set.files) {
    key.add(file.extension().string());
    key.addFile(file);
    if (settings.contains("config"))
      key.add(fs::absolute(file).parent_path().string());
  }
  return key.name();
}

} // namespace

std::optional<fs::path> continuedCheckpoint(const runtime::RunOptions &run, bool isStaged) {
  if (auto own = isStaged ? std::nullopt : runtime::findCheckpoint(run.output))
    return own;
  if (run.from && run.from->continueData)
    return runtime::findCheckpoint(run.from->checkpoint);
  return std::nullopt;
}

std::optional<std::string> findEarlierTokens(const fs::path &checkpoint, const DataSet &set,
                                             const json &settings, const recipe::Recipe &recipe,
                                             const fs::path &modelFolder) {
  // Its recipe has each set's prefix in the cache for a path.
  std::string trained =
      isFile(checkpoint / "recipe.yaml") ? readFile(checkpoint / "recipe.yaml") : "";
  std::vector<fs::path> entries;
  constexpr std::string_view folder = "/tokens/";
  for (size_t at = 0; (at = trained.find(folder, at)) != std::string::npos; ++at) {
    std::string prefix = cacheFolder("tokens") / trained.substr(at + folder.size(), 16);
    if (!isFile(prefix + ".sum") && isFile(prefix + ".report.txt") &&
        std::ranges::all_of(runtime::tokenFilesOf(prefix, objectiveOf(recipe)),
                            runtime::TokenFile::isWhole))
      entries.emplace_back(prefix);
  }
  if (entries.empty())
    return std::nullopt;
  // An adapter's template then came as `data.template`, which the checkpoint has a copy of.
  std::vector templates = {recipe.run.data.chatTemplate};
  if (fs::path own = checkpoint / "chat_template.jinja";
      recipe.lora && !templates[0] && isFile(own))
    templates.emplace_back(own);
  // A download from the hub lacked the named templates then.
  for (const std::optional<fs::path> &chatTemplate : templates)
    for (bool withNamedTemplates : {true, false}) {
      fs::path prefix = cacheFolder("tokens") /
                        nameInFormat2(set, settings, chatTemplate, modelFolder, withNamedTemplates);
      if (std::ranges::count(entries, prefix) > 0)
        return prefix;
    }
  return std::nullopt;
}

} // namespace lfc::driver
