#include "tools/lfc/Export.h"

#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Json.h"
#include "runtime/weights/Companions.h"
#include "runtime/weights/ExportTensors.h"
#include "runtime/weights/ModelFolder.h"
#include "tools/lfc/Compilation.h"
#include "tools/lfc/Process.h"
#include "tools/lfc/TokenizerFolder.h"
#include "tools/lfc/Trained.h"
#include "tools/lib/compiler/CompleteConfig.h"
#include "tools/lib/NewFolder.h"

#include <nlohmann/json.hpp>

#include <set>

namespace lfc::driver {
namespace fs = std::filesystem;
using nlohmann::json;
namespace {

/// A model that was tuned to chat ends its replies as its template does, which the base's own stop
/// ids may not include.
void writeStopIds(const fs::path &folder) {
  fs::path file = folder / "generation_config.json";
  json settings = isFile(file) ? readJsonObject(file) : json::object();
  settings["eos_token_id"] = findStopIds(folder);
  if (!settings["eos_token_id"].empty())
    writeFile(file, dumpJson(settings, 2) + "\n");
}

/// The compiler says which these are, so that the export and the run cannot disagree.
std::vector<std::string> quantizedTensorsOf(const TrainedModel &model) {
  recipe::Settings settings("export");
  settings.addArguments({"model_overrides=" + model.adapter.overrides, "target=cpu",
                         model.isClassifier() ? "task=reward" : "task=sft", "lora.base=nf4",
                         "seq_length=16", "micro_batch_size=1", "global_batch_size=1"});
  const recipe::Recipe recipe = settings.read();
  CompileOptions options = chooseOptions(recipe, RunsOn::AnyMachine);
  addConfig(options, recipe, model.folder);
  return quantizedTensors(options);
}

std::string changeConfig(const std::string &text, const runtime::ConfigChanges &changes) {
  json config = parseJson(text, "config.json");
  auto change = [&](json &part) {
    if (changes.untiesHead)
      part["tie_word_embeddings"] = false;
    if (changes.vocabulary)
      part["vocab_size"] = *changes.vocabulary;
    if (changes.vocabulary && part.contains("padded_vocab_size"))
      part["padded_vocab_size"] = *changes.vocabulary;
  };
  change(config);
  if (config.contains("text_config") && config["text_config"].is_object())
    change(config["text_config"]);
  return dumpJson(config);
}

// These return the type that they have written.

std::string writeTensors(const runtime::MergedTensors &tensors, const std::string &stem,
                         const ExportOptions &options, const fs::path &folder) {
  std::string type = options.type == "auto" ? runtime::exactType(tensors) : options.type;
  runtime::exportTensors(tensors, stem, folder, type);
  return type;
}

std::string writeWholeModel(const TrainedModel &model, const ExportOptions &options,
                            const fs::path &folder) {
  bool gainsScores = model.adapter.isClassifier && !runtime::isClassifierFolder(model.folder);
  runtime::MergedTensors tensors = runtime::listForExport(model.folder, "model");
  std::string config = readModelConfig(model.folder, model.adapter.overrides);
  if (model.adapterFolder) {
    runtime::Merge merge{*model.adapterFolder, model.adapter, gainsScores};
    if (model.adapter.nf4)
      merge.quantized = quantizedTensorsOf(model);
    config = changeConfig(config, runtime::mergeAdapter(tensors, model.folder, merge));
  }
  std::string type = writeTensors(tensors, "model", options, folder);
  const char *name = type == "bf16" ? "bfloat16" : type == "f16" ? "float16" : "float32";
  writeFile(folder / "config.json",
            runtime::configForType(gainsScores ? runtime::configForReward(config) : config, name));
  if (!model.isClassifier() && isFile(folder / "tokenizer.json"))
    writeStopIds(folder);
  return type;
}

std::string writeAdapter(const TrainedModel &model, const fs::path &adapter,
                         const ExportOptions &options, const fs::path &folder) {
  std::string type = writeTensors(runtime::listForExport(adapter, "adapter_model"), "adapter_model",
                                  options, folder);
  json config = readJsonObject(adapter / runtime::adapterConfigFile);
  config["base_model_name_or_path"] = options.base.value_or(model.adapter.base);
  writeFile(folder / runtime::adapterConfigFile, dumpJson(config, 2) + "\n");
  if (fs::path file = adapter / runtime::adapterBaseFile; isFile(file))
    writeFile(folder / file.filename(), readFile(file));
  if (model.adapter.overrides != "{}")
    fmt::print(stderr,
               "note: the adapter was trained with model_overrides={}, which lfc will "
               "apply, but PEFT must be told\n",
               model.adapter.overrides);
  return type;
}

std::string writeHubFolder(const TrainedModel &model, const ExportOptions &options,
                           const fs::path &folder) {
  runtime::writeCompanionFiles(folder, companionsOf(model));
  return options.adapterAlone && model.adapterFolder
             ? writeAdapter(model, *model.adapterFolder, options, folder)
             : writeWholeModel(model, options, folder);
}

/// It goes by way of a Hugging Face folder, which merges, widens and rounds as for serving.
std::string writeMegatronCheckpoint(const TrainedModel &model, const ExportOptions &options,
                                    const fs::path &folder) {
  if (model.isClassifier())
    throw InputError("{} is a classifier, and Megatron's GPTModel has no such head; leave out "
                     "--format",
                     options.run);
  const MegatronLayout &layout = options.layout;
  json request = {{"allow_mismatch", layout.allowsMismatch},
                  {"config_name", options.run},
                  {"model", folder / folderOfConfig},
                  {"output", folder},
                  {"layout",
                   {{"tp", layout.tp},
                    {"pp", layout.pp},
                    {"chunks", layout.chunks},
                    {"ep", layout.ep},
                    {"expert_tp", layout.expertTp},
                    {"layers", layout.layers},
                    {"padded_vocabulary", layout.paddedVocabulary},
                    {"spec", layout.spec},
                    {"grouped_experts", layout.groupedExperts}}}};
  auto run = [&](const char *job, const std::string &config) {
    request["config"] = config;
    request["complete_config"] = completeConfig(parseJson(config, "config.json"), options.run);
    runPython({job}, requestText(request));
  };
  run("check-export", readModelConfig(model.folder, model.adapter.overrides));
  createFolder(folder / folderOfConfig);
  std::string type = writeHubFolder(model, options, folder / folderOfConfig);
  run("export-checkpoint", readFile(folder / folderOfConfig / "config.json"));
  return type;
}

} // namespace

runtime::CompanionFiles companionsOf(const TrainedModel &model) {
  runtime::CompanionFiles files = runtime::readCompanionFiles(model.folder);
  return model.adapterFolder
             ? runtime::overlayCompanions(files, runtime::readCompanionFiles(*model.adapterFolder))
             : files;
}

fs::path mergeIntoCache(const TrainedModel &model) {
  CacheKey key;
  for (const fs::path &source : {model.folder, model.adapterFolder.value_or(model.folder)})
    for (const fs::path &file : std::set<fs::path>(fs::directory_iterator(source), {}))
      if (file.extension() == ".safetensors" || file.extension() == ".json") {
        key.add(file.filename().string());
        key.addFile(file);
      }
  for (const auto &[name, contents] : companionsOf(model)) {
    key.add(name);
    key.add(contents);
  }
  fs::path merged = cacheFolder("merged") / key.name();
  if (!isFile(merged / "config.json")) {
    fmt::print(stderr, "merging the adapter into its base, as {}\n", merged.string());
    NewFolder folder(merged);
    writeHubFolder(model, {}, folder.path());
    if (!isFile(merged / "config.json")) // another command may have been faster
      folder.publish();
  }
  return merged;
}

void exportModel(const ExportOptions &options) {
  checkNewFolder(options.output);
  bool isForMegatron = options.format == "megatron";
  if (options.adapterAlone && isForMegatron)
    throw InputError("--format megatron writes whole models; leave out --adapter to merge it");
  TrainedModel model(options.run, options.base, /*needsWeights=*/!options.adapterAlone);
  if (options.adapterAlone && !model.adapterFolder)
    throw InputError("--adapter needs a run with lora, but {} is a whole model; leave it out",
                     options.run);

  NewFolder folder(options.output);
  std::string type = isForMegatron ? writeMegatronCheckpoint(model, options, folder.path())
                                   : writeHubFolder(model, options, folder.path());
  folder.publish();
  fmt::print(stderr, "exported {} to {}, in {}\n",
             model.adapterFolder.value_or(model.folder).string(), options.output, type);
}

} // namespace lfc::driver
