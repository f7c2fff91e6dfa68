#include "tools/lfc/Export.h"

#include "runtime/support/Cache.h"
#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Json.h"
#include "tools/lfc/Process.h"
#include "tools/lfc/TokenizerFolder.h"
#include "tools/lfc/Trained.h"
#include "tools/lib/NewFolder.h"
#include "tools/lib/compiler/CompleteConfig.h"
#include "tools/lib/export/HubFolder.h"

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

/// Returns the type of the weights.
std::string writeHubFolder(const TrainedModel &model, const ExportOptions &options,
                           const fs::path &folder) {
  runtime::writeCompanionFiles(folder, model.companions());
  if (options.adapterAlone && model.adapterFolder) {
    if (model.adapter.overrides != "{}")
      fmt::print(stderr,
                 "note: the adapter was trained with model_overrides={}, which lfc will "
                 "apply, but PEFT must be told\n",
                 model.adapter.overrides);
    return exporter::writeAdapter(*model.adapterFolder, options.base.value_or(model.adapter.base),
                                  options.type, folder);
  }
  std::string type = exporter::writeWholeModel(model, options.type, folder);
  if (!model.isClassifier() && isFile(folder / "tokenizer.json"))
    writeStopIds(folder);
  return type;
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
  run("check-export", model.config());
  createFolder(folder / folderOfConfig);
  std::string type = writeHubFolder(model, options, folder / folderOfConfig);
  run("export-checkpoint", readFile(folder / folderOfConfig / "config.json"));
  return type;
}

} // namespace

fs::path mergeIntoCache(const TrainedModel &model) {
  CacheKey key;
  for (const fs::path &source : {model.folder, model.adapterFolder.value_or(model.folder)})
    for (const fs::path &file : std::set<fs::path>(fs::directory_iterator(source), {}))
      if (file.extension() == ".safetensors" || file.extension() == ".json") {
        key.add(file.filename().string());
        key.addFile(file);
      }
  for (const auto &[name, contents] : model.companions()) {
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
