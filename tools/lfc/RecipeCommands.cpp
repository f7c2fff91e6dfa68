// The commands that take a recipe.

#include "runtime/data/Samples.h"
#include "runtime/recipe/Keys.h"
#include "runtime/support/Json.h"
#include "runtime/train/Train.h"
#include "runtime/weights/Safetensors.h"
#include "tools/lfc/Commands.h"
#include "tools/lfc/OutputFile.h"
#include "tools/lfc/Process.h"
#include "tools/lfc/RecipeSteps.h"
#include "tools/lfc/TokenCache.h"
#include "tools/lfc/Tokenizer.h"
#include "tools/lib/NewFolder.h"
#include "tools/lib/compiler/ModelConfig.h"

#include <fmt/ranges.h>

namespace lfc::driver {
namespace {

class RecipeArguments {
public:
  explicit RecipeArguments(const CommandLine &line) {
    line.option("RECIPE", file, "A YAML file; `lfc keys` lists its keys")->required();
    line.option("SETTINGS", overrides, "KEY=VALUE: a dotted recipe key, and YAML");
  }

  /// They stand for the keys of their names.
  void addLayoutFlags(const CommandLine &line) {
    line.option("--devices N", devices, "To choose a layout for; this machine's by default");
    line.option("--cluster FILE", cluster, clusterHelp);
  }

  recipe::Settings fileAlone() const {
    fs::path path = file;
    if (std::error_code ignored; !fs::exists(path, ignored) && file.find('=') != std::string::npos)
      throw InputError("`{}` is a setting, but the recipe's file must come first; "
                       "examples/gpt2.yaml is one to start from",
                       file);
    if (path.extension() == ".lfc")
      throw InputError("{0} is an artifact, not a recipe; use `lfc-run {0}`", file);
    recipe::Settings settings(path.stem());
    settings.addFile(path);
    return settings;
  }

  recipe::Settings over(recipe::Settings settings) const {
    std::vector<std::string> all = overrides;
    if (devices)
      all.push_back(fmt::format("devices={}", *devices));
    if (cluster)
      all.push_back(pathSetting("cluster", *cluster));
    settings.addArguments(all);
    return settings;
  }

  recipe::Settings gather() const { return over(fileAlone()); }

  std::string file;

private:
  std::vector<std::string> overrides;
  std::optional<int64_t> devices;
  std::optional<std::string> cluster;
};

/// Adds what depends on the model's config, which a layout that is `auto` does too.
void fitToModel(CompileOptions &options, recipe::Settings &settings, const Model &model,
                RunsOn runsOn) {
  recipe::Recipe recipe = settings.read();
  if (recipe.choosesLayout) {
    chooseLayout(settings, model.folder(), runsOn);
    options = chooseOptions(recipe = settings.read(), runsOn);
  } else if (recipe.cluster) {
    fmt::print(stderr, "note: cluster has no effect here without parallel=auto; `lfc inspect` "
                       "takes it as --cluster\n");
  }
  addConfig(options, recipe, model.folder());
}

bool leavesTowerToData(const recipe::Recipe &recipe, const Model &model) {
  return recipe.objective.task == models::Task::Sft && !recipe.objective.patchBudget &&
         !recipe.graph && recipe.frontend != "torch" &&
         takesImages(
             parseJson(readModelConfig(model.folder(), recipe.run.modelOverrides), "config.json"));
}

void checkOutputFile(const fs::path &output, const fs::path &recipeFile,
                     const recipe::Recipe &recipe, const fs::path &model) {
  const runtime::RunOptions &run = recipe.run;
  if (std::error_code ignored; !output.has_filename() || fs::is_directory(output, ignored))
    throw InputError("-o {}: it must name a file, not a folder", output.string());
  std::vector<fs::path> inputs = {recipeFile, model, run.loraInit.value_or(""),
                                  recipe.graph.value_or(""), recipe.loss ? recipe.loss->file : ""};
  inputs.push_back(run.teacher);
  for (const runtime::RewardOptions &reward : run.policy.rewards)
    inputs.emplace_back(reward.source);
  std::vector<runtime::WeightedPath> data = run.data.paths;
  if (run.data.validationPath)
    data.push_back({*run.data.validationPath});
  for (const runtime::WeightedPath &set : data)
    inputs.insert(inputs.end(), {set.path, set.path + ".bin", set.path + ".idx"});
  checkIsNoInput(output, inputs, mayBeArtifact);
}

/// Takes MLIR's own flags out of the command line, and then parses it.
Instrumentation parseWithInstrumentation(CommandLine &line) {
  std::vector<std::string> mlirFlags, passPlugins, dialectPlugins, passesAfter;
  line.option("--load-pass-plugin FILE", passPlugins, "A library of MLIR passes");
  line.option("--load-dialect-plugin FILE", dialectPlugins, "A library of MLIR dialects");
  line.option("--passes-after STAGE=PASSES", passesAfter,
              "Run these too, written as in an MLIR pass pipeline");
  auto isMlirFlag = [](const std::string &word) { return word.starts_with("--mlir-"); };
  std::ranges::copy_if(line.arguments, std::back_inserter(mlirFlags), isMlirFlag);
  std::erase_if(line.arguments, isMlirFlag);
  line.parse();

  Instrumentation instrumentation{.hasMlirFlags = !mlirFlags.empty()};
  for (const std::string &text : passesAfter) {
    size_t equals = text.find('=');
    if (equals == std::string::npos ||
        std::ranges::count(stageNames(), text.substr(0, equals)) == 0)
      throw InputError("--passes-after is {}, but must be STAGE=PASSES, with one of the stages {}",
                       text, fmt::join(stageNames(), ", "));
    instrumentation.added.push_back({text.substr(0, equals), text.substr(equals + 1)});
  }
  if (!passPlugins.empty() && passesAfter.empty())
    throw InputError("--load-pass-plugin is given, but none of its passes would run; add "
                     "--passes-after STAGE=PASS");
  if (!mlirFlags.empty() || !passesAfter.empty() || !dialectPlugins.empty())
    configureMlir(mlirFlags, passPlugins, dialectPlugins);
  return instrumentation;
}

} // namespace

void trainCommand(CommandLine &line) {
  recordStart();
  RecipeArguments arguments(line);
  std::optional<std::string> stageFolder;
  bool profile = false;
  line.examples("  lfc train examples/gpt2.yaml data.path=book.txt\n"
                "  lfc train examples/gpt2.yaml data.path=books/ steps=500 optimizer.lr=1e-4\n"
                "  lfc train examples/gpt2.yaml data.path=book.txt target=cuda:sm_90 --stage job");
  line.option("--stage DIR", stageFolder, "Do not train, but fill a movable folder for lfc-run");
  line.flag("--profile", profile, "Do not train, but time each command of a few steps")
      ->excludes("--stage");
  arguments.addLayoutFlags(line);
  line.parse();

  // Each step costs more than the one before, so that a mistake shows as early as it can.
  recipe::Settings settings = arguments.gather();
  recipe::Recipe recipe = settings.read();
  std::vector<DataSet> sets = findDataSets(recipe.run.data);
  runtime::checkOptions(recipe.run);
  if (recipe.objective.task == models::Task::Grpo)
    runtime::checkRewards(recipe.run);
  if (stageFolder)
    checkNewFolder(*stageFolder, "--stage");
  RunsOn runsOn = stageFolder ? RunsOn::AnyMachine : RunsOn::ThisMachine;
  CompileOptions options = chooseOptions(recipe, runsOn);
  Model model(recipe);
  auto prepareData = [&] {
    inheritTemplate(settings, model);
    const recipe::Recipe own = settings.read();
    std::optional<fs::path> continued = continuedCheckpoint(own.run, stageFolder.has_value());
    bool hasImages = false;
    replaceDataPaths(settings, sets, [&](const DataSet &set) {
      std::string prefix = prepareSet(set, own, model.folder(), continued);
      hasImages |= isFile(runtime::sampleFile(prefix, "images") + ".idx");
      return prefix;
    });
    return hasImages;
  };
  const bool preparesFirst = leavesTowerToData(recipe, model);
  if (preparesFirst) {
    model.fetch(/*weights=*/false);
    if (prepareData()) {
      settings.set("data.patch_budget", recipe::Node::scalar("max"));
      options = chooseOptions(settings.read(), runsOn);
    }
  }
  fitToModel(options, settings, model, runsOn);
  auto compile = [&] {
    options.recipe = settings.toYaml(recipe::Phase::Compile);
    return compileThroughCache(options, recipe.run.modelOverrides, runsOn);
  };
  // The trained tokens depend on the weights, but a recipe that fails must not wait for a download.
  fs::path artifact;
  if (recipe.hubName && !runtime::hasSafetensors(model.folder(), "model"))
    artifact = compile();
  model.fetch(recipe.needsWeights());
  if (chooseTrainedTokens(options, settings, model) || artifact.empty())
    artifact = compile();

  settings.set("model", recipe::literalPath(model.folder().string()));
  if (recipe.objective.task == models::Task::Distill) {
    const Model teacher = Model::teacherOf(recipe);
    teacher.fetch(/*weights=*/true);
    settings.set("distill.teacher", recipe::literalPath(teacher.folder().string()));
  }
  if (!preparesFirst)
    prepareData();
  if (stageFolder) {
    runtime::checkRun(runtime::ArtifactFile::load(artifact), settings.read().run);
    stage(*stageFolder, artifact, settings);
    fmt::print(stderr, "staged; to train, run: lfc-run {}\n", *stageFolder);
    return;
  }
  std::vector<std::string> runArguments = settings.runArguments();
  runArguments.insert(runArguments.begin(), artifact);
  if (profile)
    runArguments.emplace_back("--profile");
  becomeRuntime(runArguments);
}

void compileCommand(CommandLine &line) {
  RecipeArguments arguments(line);
  std::optional<std::string> output, emit;
  line.examples(
      "  lfc compile examples/gpt2.yaml target=cuda:sm_90 -o gpt2.lfc\n"
      "  lfc compile examples/gpt2.yaml --emit=model\n"
      "  lfc compile examples/gpt2.yaml -o gpt2.lfc --mlir-print-ir-after=fuse --mlir-timing\n\n"
      "It takes the --mlir-* flags for printing and timing that `lfc-opt --help` lists.");
  line.option("-o,--output FILE", output, "Where the artifact or the IR goes");
  std::vector<std::string> stages = stageNames();
  stages.insert(stages.end(), kernelStages.begin(), kernelStages.end());
  line.option("--emit STAGE", emit, "Print the IR after this stage instead, or the kernels")
      ->check(CLI::IsMember(stages));
  arguments.addLayoutFlags(line);
  Instrumentation instrumentation = parseWithInstrumentation(line);

  recipe::Settings settings = arguments.gather();
  const recipe::Recipe recipe = settings.read();
  if (!output && !emit)
    throw InputError("add -o X.lfc to say where the artifact goes");
  CompileOptions options = chooseOptions(recipe, RunsOn::AnyMachine);
  Model model(recipe);
  if (output)
    checkOutputFile(*output, arguments.file, recipe, model.folder());
  fitToModel(options, settings, model, RunsOn::AnyMachine);
  chooseTrainedTokens(options, settings, model);
  options.recipe = settings.toYaml();
  if (!emit)
    compileTo(*output, options, RunsOn::AnyMachine, instrumentation);
  else if (output)
    publishFile(*output, emitStage(options, *emit, instrumentation));
  else
    fmt::print("{}", emitStage(options, *emit, instrumentation));
}

void prepareCommand(CommandLine &line) {
  RecipeArguments arguments(line);
  std::optional<std::string> output;
  int64_t show = 0;
  line.examples("  lfc prepare examples/gpt2.yaml data.path=books/ -o tokens/books\n"
                "  lfc prepare examples/sft.yaml data.path=chats.jsonl --show 3");
  line.option("-o,--output PREFIX", output, "Write the token files there");
  line.option("--show N", show, "Print so many samples, with the tokens that count marked")
      ->check(CLI::PositiveNumber);
  line.parse();

  recipe::Settings settings = arguments.gather();
  recipe::Recipe recipe = settings.read();
  std::vector<DataSet> sets = findDataSets(recipe.run.data);
  if (output) {
    if (!fs::path(*output).has_filename())
      throw InputError("-o {0}: it must be a prefix for token files, such as {0}train", *output);
    if (sets.size() > 1)
      throw InputError("-o names one set of token files, but the recipe has {} data sets; "
                       "prepare one at a time, with data.path=PATH data.validation=none",
                       sets.size());
  }
  if ((output || show > 0) && sets.front().path == "random")
    throw InputError("data.path is random, which has no files, so there is nothing to prepare");
  Model model(recipe);
  model.fetch(/*weights=*/false);
  inheritTemplate(settings, model);
  recipe = settings.read();
  for (const DataSet &set : sets) {
    bool mergesShards = output && !set.shards.empty();
    std::string prefix = mergesShards ? *output : prepareSet(set, recipe, model.folder());
    if (output)
      mergeSets(mergesShards ? set.shards : std::vector{prefix}, *output, recipe);
    if (show > 0)
      fmt::print("{}", showSamples(prefix, show, recipe, tokenizerOfRun(recipe, model.folder())));
    else
      fmt::print("{}\n", output.value_or(prefix));
  }
}

void planCommand(CommandLine &line) {
  RecipeArguments arguments(line);
  size_t count = 5;
  bool asJson = false;
  line.examples(
      "  lfc plan recipe.yaml target=cuda:h100 --devices 64\n"
      "  lfc plan recipe.yaml --devices 64 parallel.tp=8    # what the command sets is kept\n"
      "  lfc plan recipe.yaml --devices 64 --cluster runs/profiled --json");
  arguments.addLayoutFlags(line);
  line.option("--top N", count, "How many layouts to list")
      ->check(CLI::Range(1, 20))
      ->capture_default_str();
  line.flag("--json", asJson, "Print JSON instead of a table");
  line.parse();

  recipe::Settings file = arguments.fileAlone(), settings = arguments.over(file);
  bool hadLayout = settings.choosesLayout() || file.isSet("devices") ||
                   std::ranges::any_of(recipe::allKeys(), [&](const recipe::Key &key) {
                     return key.name.starts_with("parallel.") && settings.isSet(key.name);
                   });
  if (!settings.choosesLayout())
    settings.openLayout();
  fmt::print("{}",
             describePlans(settings, Model(settings.read()).folder(), hadLayout, count, asJson));
}

} // namespace lfc::driver
