#include "tools/lfc/Serving.h"

#include "runtime/support/Json.h"
#include "runtime/weights/TensorTable.h"
#include "tools/lfc/Compilation.h"
#include "tools/lfc/OutputFile.h"
#include "tools/lfc/Process.h"
#include "tools/lfc/Tokenizer.h"
#include "tools/lfc/Tracing.h"
#include "tools/lib/compiler/ModelConfig.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>

namespace lfc::driver {
namespace {

void checkSettings(const std::vector<std::string> &settings) {
  constexpr std::array<std::string_view, 8> keys = {
      "target",       "precision",       "kernels",  "parallel.tp",
      "memory_limit", "model_overrides", "frontend", "trust_remote_code"};
  for (const std::string &setting : settings)
    if (std::ranges::count(keys, setting.substr(0, setting.find('='))) == 0 &&
        !setting.starts_with("model_overrides."))
      throw InputError(
          "`{}` is no setting of this command, whose keys are {}; text goes after --prompt",
          setting, fmt::join(keys, ", "));
}

/// The KV cache is allocated whole, so a model's very long context is left for --length to ask for.
int64_t defaultLength(const std::string &configText, int64_t most) {
  json config = parseJson(configText, "config.json");
  if (config["text_config"].is_object())
    config = json(config["text_config"]);
  for (const char *key : {"max_position_embeddings", "n_positions"})
    if (config[key].is_number_integer())
      return std::clamp<int64_t>(config[key], 1, most);
  return config["model_type"] == "gpt2" ? std::min<int64_t>(1024, most) : most;
}

/// As a recipe's `lora`. The file's tensors say exactly which modules are adapted, however the
/// adapter's config names them.
json describeAdapter(const TrainedModel &model, const fs::path &folder) {
  constexpr std::string_view ending = ".lora_A.weight";
  json targets = json::array();
  for (const auto &[name, tensor] : runtime::listSafetensors(folder, "adapter_model"))
    if (name.starts_with(runtime::adapterPrefix) && name.ends_with(ending))
      targets.push_back(
          name.substr(0, name.size() - ending.size()).substr(runtime::adapterPrefix.size()));
  return {{"rank", model.adapter.rank},
          {"alpha", model.adapter.alpha},
          {"targets", targets},
          {"base", model.adapter.nf4 ? "nf4" : "none"}};
}

/// Whether `lora` and `tokens.train` can express it. Any other adapter is served merged.
bool isAttachable(const runtime::AdapterConfig &adapter, const fs::path &folder) {
  bool isOwn = !adapter.baseSample.empty();
  return adapter.keyBeyondRecipes.empty() &&
         std::ranges::all_of(runtime::listSafetensors(folder, "adapter_model"),
                             [&](const auto &each) {
                               const std::string &name = each.first;
                               return isOwn || name.ends_with(".lora_A.weight") ||
                                      name.ends_with(".lora_B.weight") ||
                                      name.ends_with("lm_head.base_layer.weight");
                             });
}

bool needsMerging(const TrainedModel &model) {
  return model.adapterFolder &&
         (model.isClassifier() || !isAttachable(model.adapter, *model.adapterFolder));
}

recipe::Settings settingsFor(const TrainedModel &model, const ServingOptions &options) {
  if (model.isClassifier() && !options.takesRewardModels)
    throw InputError("{} is a reward model, which scores text and predicts none", options.model);
  recipe::Settings settings("generate");
  settings.addArguments({"model_overrides=" + model.adapter.overrides, "parallel.sequence=false",
                         "recompute=none", fmt::format("micro_batch_size={}", options.batch),
                         fmt::format("global_batch_size={}", options.batch),
                         "data.template_arguments=" + options.templateArguments});
  json adapter = model.adapterFolder ? describeAdapter(model, *model.adapterFolder) : json();
  if (model.adapterFolder)
    settings.addArguments({"lora=" + dumpJson(adapter),
                           fmt::format("tokens.train={}", model.adapter.trainedTokens())});
  settings.addArguments(options.settings);
  std::string config = readModelConfig(model.folder, settings.read().run.modelOverrides);
  // With the tower there, an adapter that has a part for it loads whether or not it is used.
  bool needsTower = false;
  for (std::string_view prefix : towerOf(parseJson(config, "config.json")))
    for (const json &target : adapter["targets"])
      needsTower |= target.get<std::string>().starts_with(prefix);
  settings.addArguments({fmt::format(
      "data.patch_budget={}", std::max<int64_t>(options.patches.value_or(0), needsTower ? 1 : 0))});
  settings.addArguments({fmt::format(
      "seq_length={}", options.length.value_or(defaultLength(config, options.longest)))});
  return settings;
}

CompileOptions compileOptionsFor(const TrainedModel &model, const ServingOptions &serving,
                                 RunsOn runsOn) {
  const recipe::Settings settings = settingsFor(model, serving);
  const recipe::Recipe recipe = settings.read();
  CompileOptions options = chooseOptions(recipe, runsOn);
  if (model.adapterFolder)
    checkCodeMayRun(*model.adapterFolder, recipe);
  addConfig(options, recipe, model.folder);
  options.objective.task = models::Task::Generate;
  options.objective.rewinds = serving.rewinds;
  options.recipe = settings.toYaml(recipe::Phase::Compile);
  return options;
}

std::vector<fs::path> foldersOf(const TrainedModel &model) {
  return {model.folder, model.adapterFolder.value_or(model.folder)};
}

bool holdsScores(const fs::path &file) {
  json found = json::parse(std::ifstream(file), nullptr, /*allow_exceptions=*/false);
  return found.contains("length") && found.contains("perplexity");
}

/// Earlier scores may lie in the model's folder, and are replaced.
void checkScoresFile(const fs::path &output, const TrainedModel &model,
                     const ServingOptions &options, const json &request) {
  std::vector<fs::path> inputs = foldersOf(model);
  inputs.emplace_back(options.chatTemplate.value_or(""));
  for (const char *key : {"data", "task_folder", "perplexity"})
    for (const json &path : request.at(key))
      inputs.emplace_back(path.get<std::string>());
  checkIsNoInput(output, inputs, holdsScores);
}

std::vector<std::string> serverCommand(const TrainedModel &model, const ServingOptions &options) {
  fs::path artifact = compileThroughCache(compileOptionsFor(model, options, RunsOn::ThisMachine),
                                          settingsFor(model, options).read().run.modelOverrides,
                                          RunsOn::ThisMachine);
  std::vector<std::string> command = {lfcRunProgram(), artifact, "--serve",
                                      pathSetting("model", model.folder)};
  if (model.adapterFolder)
    command.push_back(pathSetting("lora.init", *model.adapterFolder));
  return command;
}

} // namespace

json prepareRewardModel(const ServingOptions &options) {
  TrainedModel model(options.model, options.base);
  if (!model.isClassifier())
    throw InputError(
        "{} is no reward model, as its config names no ForSequenceClassification; train "
        "one with task=reward",
        options.model);
  if (needsMerging(model))
    model = TrainedModel(mergeIntoCache(model), std::nullopt);
  return {{"server", serverCommand(model, options)}, {"model", model.folder}};
}

void compileServer(const ServingOptions &options, const std::string &output) {
  checkSettings(options.settings);
  TrainedModel model(options.model, options.base, /*needsWeights=*/false);
  checkIsNoInput(output, foldersOf(model), mayBeArtifact);
  if (needsMerging(model) && !model.isClassifier())
    throw InputError("lfc-run cannot put {} on its base as it loads; merge the two with `lfc "
                     "export`, and compile for the result",
                     options.model);
  compileTo(output, compileOptionsFor(model, options, RunsOn::AnyMachine), RunsOn::AnyMachine);
}

json prepareServer(ServingOptions options, json request) {
  checkSettings(options.settings);
  TrainedModel model(options.model, options.base);
  if (json output = request.value("output", json()); output.is_string())
    checkScoresFile(output.get<std::string>(), model, options, request);
  if (needsMerging(model) && !model.isClassifier())
    model = TrainedModel(mergeIntoCache(model), std::nullopt);
  const fs::path tokenizer = tokenizerFolder(model.folder, model.companions());
  const recipe::Recipe recipe = settingsFor(model, options).read();
  if (!isFile(tokenizer / "tokenizer.json"))
    throw InputError(
        "{} has no tokenizer.json; put one there (a tokenizer's save_pretrained writes it)",
        model.adapterFolder.value_or(model.folder).string());
  json config = parseJson(readModelConfig(model.folder, recipe.run.modelOverrides), "config.json");
  if (takesImages(config))
    config = completeConfig(config, options.model);
  else
    config.erase("vision_config");
  request.update({{"model", tokenizer}, {"config", config}});
  if (!takesImages(config) && !request.value("images", json::array()).empty())
    throw InputError("--image is given, but {} takes no images, as it has no vision_config that "
                     "lfc builds; leave "
                     "the flag out",
                     options.model);
  // A program pays for all the patches that it has room for, so it gets little more than it needs.
  if (takesImages(config) && request.contains("images") && !options.patches)
    options.patches = std::stoll(askPython("count-patches", request));
  return {{"server", serverCommand(model, options)},
          {"model", tokenizer},
          {"config", config},
          {"patches", orNull(options.patches)},
          {"template", orNull(options.chatTemplate)},
          {"template_arguments",
           parseJson(recipe.preparation.templateArguments, "--template-arguments")}};
}

} // namespace lfc::driver
