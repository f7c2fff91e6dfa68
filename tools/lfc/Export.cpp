#include "tools/lfc/Model.h"

#include "runtime/support/Json.h"
#include "tools/lfc/Commands.h"
#include "tools/lfc/Process.h"
#include "tools/lfc/Tokenizer.h"
#include "tools/lib/NewFolder.h"
#include "tools/lib/compiler/ModelConfig.h"

namespace lfc::driver {
namespace {

/// A 0 or an empty list stands for the default, which depends on the model.
struct MegatronLayout {
  int64_t tp = 1, pp = 1, chunks = 1, ep = 1, expertTp = 0;
  std::vector<int64_t> layers; ///< of each stage
  int64_t paddedVocabulary = 0;
  std::string spec = "te"; ///< or local, mindspeed
  bool groupedExperts = false, allowsMismatch = false;
};

struct ExportOptions {
  std::string run, output;
  std::string type = "auto"; ///< or bf16, f16, f32
  bool adapterAlone = false;
  std::optional<std::string> base;
  std::string format = "huggingface"; ///< or megatron
  MegatronLayout layout;
};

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
    askPython(job, request);
  };
  run("check-export", model.config());
  createFolder(folder / folderOfConfig);
  std::string type = writeHubFolder(model, options, folder / folderOfConfig);
  run("export-checkpoint", readFile(folder / folderOfConfig / "config.json"));
  return type;
}

constexpr const char *megatronGroup = "With --format megatron";

void addMegatronFlags(const CommandLine &line, MegatronLayout &layout) {
  auto addNumber = [&](const char *usage, auto &value, int least, int most, const char *help) {
    return line.option(usage, value, help)->check(CLI::Range(least, most).description(""));
  };
  line.app.option_defaults()->group(megatronGroup);
  addNumber("--tp N", layout.tp, 1, 999, "Tensor ranks");
  addNumber("--pp N", layout.pp, 1, 999, "Pipeline ranks");
  addNumber("--chunks N", layout.chunks, 1, 999, "Virtual stages of each pipeline rank");
  addNumber("--ep N", layout.ep, 1, 999, "Expert ranks");
  addNumber("--expert-tp N", layout.expertTp, 1, 999,
            "Ranks that share an expert; --tp by default");
  addNumber("--layers LIST", layout.layers, 0, 1024, "Each stage's count of layers: 3,4,4,1")
      ->delimiter(',');
  addNumber("--padded-vocab-size N", layout.paddedVocabulary, 1, 1 << 24,
            "The embedding's rows; by default the fewest that --tp divides");
  line.option("--spec", layout.spec, "Whose layers will load it: te is Transformer Engine")
      ->check(CLI::IsMember({"te", "local", "mindspeed"}))
      ->capture_default_str();
  line.flag("--grouped-experts", layout.groupedExperts, "For --moe-grouped-gemm");
  line.flag("--allow-mismatch", layout.allowsMismatch, "Go on where its outputs would differ");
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
  addFiles(key, model.companions());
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

void exportCommand(CommandLine &line) {
  ExportOptions options;
  line.examples("  lfc export runs/sft -o models/tuned\n"
                "  lfc export runs/base -o checkpoints/base --format megatron --tp 2 --pp 4");
  line.option("RUN", options.run, "A run, a checkpoint or a PEFT folder")->required();
  line.option("-o,--output DIR", options.output, "A new or empty folder")->required();
  line.option("--dtype", options.type, "Of the weights; auto rounds nothing")
      ->check(CLI::IsMember({"auto", "bf16", "f16", "f32"}))
      ->capture_default_str();
  line.flag("--adapter", options.adapterAlone, "Do not merge, but write the adapter alone");
  line.option("--base MODEL", options.base, "An adapter's base, if not the one that it names");
  line.option("--format", options.format, "See docs/megatron.md")
      ->check(CLI::IsMember({"huggingface", "megatron"}))
      ->capture_default_str();
  addMegatronFlags(line, options.layout);
  line.parse();

  bool isForMegatron = options.format == "megatron";
  for (const CLI::Option *option : line.app.get_options())
    if (*option && option->get_group() == megatronGroup && !isForMegatron)
      throw InputError("{} is for a Megatron checkpoint; add --format megatron, or leave it out",
                       option->get_name());
  checkNewFolder(options.output);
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
