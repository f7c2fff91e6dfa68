#include "tools/lfc/RecipeSteps.h"

#include "runtime/data/Samples.h"
#include "runtime/support/Json.h"
#include "tools/lfc/OutputFile.h"
#include "tools/lfc/Process.h"
#include "tools/lfc/TokenCache.h"
#include "tools/lfc/Tokenizer.h"
#include "tools/lib/compiler/ModelConfig.h"

#include <algorithm>

namespace lfc::driver {
namespace {

/// Raise this whenever the same files and settings are to give other token files.
constexpr const char *tokenFormat = "tokens 3";

/// No refusal, since Megatron keeps its indices in a folder that is named like the prefix.
void noteHiddenText(const DataSet &set) {
  std::error_code ignored;
  if (set.path == "random" || !fs::exists(set.path, ignored))
    return;
  fmt::print(stderr, "note: {0} is read as the token files {1}.bin and .idx; for the text in {2}\n",
             set.key, set.path,
             fs::is_directory(set.path, ignored) ? fmt::format("the folder, write {}/", set.path)
                                                 : "the file of that name, move them away");
}

void checkTokenizer(const std::string &subject, const fs::path &modelFolder) {
  if (!fs::exists(modelFolder / "tokenizer.json"))
    throw InputError("{}, but the model's folder {} has no tokenizer.json; put one there (a "
                     "tokenizer's save_pretrained writes it), or use .bin/.idx files",
                     subject, modelFolder.string());
}

/// All of a request that shapes the tokens, but for the content of files.
json settingsOf(const recipe::Recipe &recipe, const fs::path &modelFolder) {
  constexpr std::array tooLong = {"error", "drop", "cut"};
  schema::Objective objective = objectiveOf(recipe);
  json settings = {{"task", taskName(objective)},
                   {"max_tokens", nullptr},
                   {"seq_length", nullptr},
                   {"too_long", tooLong.at(static_cast<size_t>(recipe.run.data.tooLong))},
                   {"bad_rows", recipe.preparation.badRows},
                   {"fields", parseJson(recipe.preparation.fields, "data.fields")},
                   {"template_arguments",
                    parseJson(recipe.preparation.templateArguments, "data.template_arguments")}};
  // Prompts are held to their length as they are opened.
  if (objective != schema::Objective::Pretrain && objective != schema::Objective::Grpo) {
    settings["seq_length"] = recipe.seqLength;
    settings["max_tokens"] = runtime::longestSample(recipe.seqLength, objective);
  }
  const json effective =
      parseJson(readModelConfig(modelFolder, recipe.run.modelOverrides), "config.json");
  if (takesImages(effective))
    settings.update(
        {{"config", effective}, {"patch_budget", orNull(recipe.objective.patchBudget)}});
  return settings;
}

TokenSources sourcesOf(const std::vector<fs::path> &files, const json &settings,
                       const recipe::Recipe &recipe, const fs::path &modelFolder) {
  TokenSources sources{.files = files};
  CacheKey key;
  key.add(tokenFormat);
  key.add(dumpJson(settings));
  // The config has a say in the tokenizer's class, and in which tokens are special.
  runtime::CompanionFiles companions = runtime::readCompanionFiles(modelFolder);
  json config = readJsonObject(modelFolder / "config.json");
  companions["config.json"] =
      dumpJson({config["bos_token_id"], config["eos_token_id"], config["model_type"],
                config["model_name"], config["tokenizer_class"]});
  addFiles(key, companions);
  for (const auto &[name, contents] : companions)
    sources.files.push_back(modelFolder / name);
  if (const auto &file = recipe.run.data.chatTemplate) {
    key.add("data.template");
    key.addFile(*file);
    sources.files.push_back(*file);
  }
  for (const fs::path &file : files) {
    std::string name = file.filename();
    key.add(name.substr(std::min(name.find('.'), name.size()))); // it may tell the format
    key.addFile(file);
    if (settings.contains("config")) // images' paths are relative to it
      key.add(fs::absolute(file).parent_path().string());
  }
  sources.name = key.name();
  return sources;
}

std::string tokenize(const DataSet &set, const recipe::Recipe &recipe, const fs::path &modelFolder,
                     const std::optional<fs::path> &continued) {
  const fs::path tokenizer = tokenizerOfRun(recipe, modelFolder, continued);
  checkTokenizer(fmt::format("{}: {} is text", set.key, set.path), tokenizer);
  const auto &chatTemplate = recipe.run.data.chatTemplate;
  if (chatTemplate && !isFile(*chatTemplate))
    throw InputError("data.template is {}, which is no file", chatTemplate->string());
  const json settings = settingsOf(recipe, modelFolder);
  if (auto earlier = continued ? findEarlierTokens(*continued, set, settings, recipe, modelFolder)
                               : std::nullopt) {
    fmt::print(stderr, "the run goes on with the tokens that an earlier lfc made of {}\n",
               set.path);
    return *earlier;
  }

  bool mustBeHeldOut = set.key == "data.validation" &&
                       std::ranges::any_of(recipe.run.data.paths, [&](const auto &trained) {
                         std::error_code ignored;
                         return fs::equivalent(trained.path, set.path, ignored);
                       });
  std::vector<fs::path> files = chooseSplit(withoutOutputs(set, recipe.run.output), mustBeHeldOut);
  for (const fs::path &file : files)
    checkIsReadable(set.key, file);
  std::string prefix = cachedTokens(
      objectiveOf(recipe), [&] { return sourcesOf(files, settings, recipe, tokenizer); },
      [&](const std::string &draft) {
        fmt::print(stderr, "tokenizing {}{}\n", set.path,
                   recipe.objective.task == models::Task::Distill
                       ? fmt::format(", which task distill reads as task {} does",
                                     taskName(objectiveOf(recipe)))
                       : "");
        json request = settings;
        request.update({{"key", set.key},
                        {"files", files},
                        {"model", tokenizer},
                        {"prefix", draft},
                        {"template", orNull(chatTemplate)}});
        if (settings.contains("config"))
          request["config"] = completeConfig(settings["config"], modelFolder);
        askPython("prepare", request);
      });
  fmt::print(stderr, "{}", readFile(prefix + ".report.txt"));
  return prefix;
}

std::string mergeShards(const DataSet &set, const recipe::Recipe &recipe) {
  auto identify = [&] {
    TokenSources sources;
    CacheKey key;
    key.add(tokenFormat);
    key.add(taskName(objectiveOf(recipe)));
    for (const std::string &shard : set.shards)
      for (const std::string &pair : runtime::tokenFilesOf(shard, objectiveOf(recipe)))
        for (const char *extension : {".idx", ".bin"})
          key.addFile(sources.files.emplace_back(pair + extension));
    sources.name = key.name();
    return sources;
  };
  return cachedTokens(objectiveOf(recipe), identify,
                      [&](const std::string &draft) { mergeSets(set.shards, draft, recipe); });
}

} // namespace

std::string prepareSet(const DataSet &set, const recipe::Recipe &recipe,
                       const fs::path &modelFolder, const std::optional<fs::path> &continued) {
  if (set.files.empty() && set.shards.empty()) {
    noteHiddenText(set);
    const recipe::Preparation &own = recipe.preparation;
    if (own.fields != "{}" || own.templateArguments != "{}" || own.badRows != "error")
      fmt::print(stderr,
                 "note: {} is tokens already, so data.fields, data.template_arguments and "
                 "data.bad_rows have no effect on it\n",
                 set.path);
    return set.path;
  }
  std::string prefix =
      set.files.empty() ? mergeShards(set, recipe) : tokenize(set, recipe, modelFolder, continued);
  // The runtime's messages know the set only by its prefix.
  fmt::print(stderr, "the tokens of {} are {}\n", set.path, prefix);
  return prefix;
}

void mergeSets(const std::vector<std::string> &prefixes, const std::string &output,
               const recipe::Recipe &recipe) {
  // To leave such an input out instead would lose it, if it is a shard and no earlier result.
  std::vector<fs::path> inputs;
  for (const std::string &prefix : prefixes)
    for (const std::string &pair : runtime::tokenFilesOf(prefix, objectiveOf(recipe)))
      inputs.emplace_back(pair + ".bin");
  for (const std::string &pair : runtime::tokenFilesOf(output, objectiveOf(recipe)))
    checkIsNoInput(pair + ".bin", inputs);
  askPython("merge",
            {{"prefixes", prefixes}, {"prefix", output}, {"task", taskName(objectiveOf(recipe))}});
}

std::string showSamples(const std::string &prefix, int64_t count, const recipe::Recipe &recipe,
                        const fs::path &modelFolder) {
  checkTokenizer("--show turns tokens into text", modelFolder);
  return askPython("show", {{"model", modelFolder},
                            {"prefix", prefix},
                            {"task", taskName(objectiveOf(recipe))},
                            {"count", count}});
}

} // namespace lfc::driver
