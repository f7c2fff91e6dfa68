#include "tools/lfc/Commands.h"

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/recipe/Keys.h"
#include "runtime/support/Cache.h"
#include "runtime/support/Error.h"
#include "runtime/train/Train.h"
#include "tools/lfc/Compilation.h"
#include "tools/lfc/Data.h"
#include "tools/lfc/EarlierTokens.h"
#include "tools/lfc/Model.h"
#include "tools/lfc/OutputFile.h"
#include "tools/lfc/Planning.h"
#include "tools/lfc/Prepare.h"
#include "tools/lfc/Process.h"
#include "tools/lfc/Stage.h"
#include "tools/lfc/TokenizerFolder.h"
#include "tools/lfc/TrainedTokens.h"
#include "tools/lib/Program.h"
#include "tools/lib/report/Report.h"
#include "tools/lib/report/inspect/Inspect.h"

#include <fmt/ranges.h>

namespace lfc::driver {
namespace fs = std::filesystem;
namespace {

recipe::Settings readRecipeFile(const RecipeArguments &arguments) {
  fs::path file = arguments.file;
  std::error_code ignored;
  if (!fs::exists(file, ignored) && arguments.file.find('=') != std::string::npos)
    throw InputError("`{}` is a setting, but the recipe's file must come first; "
                     "examples/gpt2.yaml is one to start from",
                     arguments.file);
  if (file.extension() == ".lfc")
    throw InputError("{0} is an artifact, not a recipe; use `lfc-run {0}`", arguments.file);
  recipe::Settings settings(file.stem());
  settings.addFile(file);
  return settings;
}

recipe::Settings withArguments(recipe::Settings settings, const RecipeArguments &arguments) {
  std::vector<std::string> all = arguments.settings;
  if (arguments.devices)
    all.push_back(fmt::format("devices={}", *arguments.devices));
  if (arguments.cluster)
    all.push_back("cluster=" + recipe::toYaml(recipe::literalPath(*arguments.cluster)));
  settings.addArguments(all);
  return settings;
}

/// Writing a page must not cost anyone a file of another kind.
void writePage(const fs::path &file, const std::string &page) {
  std::error_code ignored;
  if (!file.has_filename() || fs::is_directory(file, ignored))
    throw InputError("{} is a folder; name a file for the page, such as page.html", file.string());
  if (fs::is_regular_file(file, ignored) && fs::file_size(file, ignored) > 0 &&
      file.extension() != ".html" && file.extension() != ".htm")
    throw InputError("{} exists and is no .html file; choose another name for the page",
                     file.string());
  publishFile(file, page);
  fmt::print(stderr, "wrote {}\n", file.string());
}

recipe::Settings gatherSettings(const RecipeArguments &arguments) {
  return withArguments(readRecipeFile(arguments), arguments);
}

void noteIdleCluster(const recipe::Recipe &recipe) {
  if (recipe.cluster && !recipe.choosesLayout)
    fmt::print(stderr,
               "note: cluster has no effect here without parallel=auto; `lfc inspect` takes "
               "it as --cluster\n");
}

void checkOutputFile(const fs::path &output, const fs::path &recipeFile,
                     const recipe::Recipe &recipe, const fs::path &model) {
  const runtime::RunOptions &run = recipe.run;
  if (std::error_code ignored; !output.has_filename() || fs::is_directory(output, ignored))
    throw InputError("-o {}: it must name a file, not a folder", output.string());
  std::vector<fs::path> inputs = {recipeFile, model, run.loraInit.value_or(""),
                                  recipe.graph.value_or("")};
  std::vector<runtime::WeightedPath> data = run.data.paths;
  if (run.data.validationPath)
    data.push_back({*run.data.validationPath});
  for (const runtime::WeightedPath &set : data)
    inputs.insert(inputs.end(), {set.path, set.path + ".bin", set.path + ".idx"});
  checkIsNoInput(output, inputs, mayBeArtifact);
}

/// A run that goes on from another's weights keeps the template that those were tuned with. Where
/// they are gone, its own checkpoints have it. An adapter's comes with `tokenizerOfRun`.
void inheritTemplate(recipe::Settings &settings, const Model &model) {
  constexpr const char *name = "chat_template.jinja";
  const recipe::Recipe recipe = settings.read();
  const runtime::RunOptions &run = recipe.run;
  std::optional<fs::path> earlier = run.from ? run.from->checkpoint : run.loraInit;
  if (!earlier || recipe.lora || run.data.chatTemplate ||
      recipe.objective.task == models::Task::Pretrain)
    return;
  std::error_code ignored;
  fs::path file =
      runtime::findModelFolder(fs::exists(*earlier, ignored) ? *earlier : run.output) / name;
  fs::path own = model.folder() / name;
  if (!isFile(file) || (isFile(own) && readFile(own) == readFile(file)))
    return;
  fmt::print(stderr, "note: data.template is not set, so it is the earlier run's, {}\n",
             file.string());
  settings.set("data.template", recipe::literalPath(file.string()));
}

Instrumentation instrumentationFor(const CompileArguments &own) {
  Instrumentation instrumentation;
  for (const std::string &text : own.passesAfter) {
    size_t equals = text.find('=');
    if (equals == std::string::npos ||
        std::ranges::count(stageNames(), text.substr(0, equals)) == 0)
      throw InputError("--passes-after is {}, but must be STAGE=PASSES, with one of the stages {}",
                       text, fmt::join(stageNames(), ", "));
    instrumentation.added.push_back({text.substr(0, equals), text.substr(equals + 1)});
  }
  if (!own.passPlugins.empty() && own.passesAfter.empty())
    throw InputError("--load-pass-plugin is given, but none of its passes would run; add "
                     "--passes-after STAGE=PASS");
  instrumentation.hasMlirFlags = !own.mlirFlags.empty();
  if (instrumentation.hasMlirFlags || !own.passesAfter.empty() || !own.dialectPlugins.empty())
    configureMlir(own.mlirFlags, own.passPlugins, own.dialectPlugins);
  return instrumentation;
}

} // namespace

// Each step costs more than the one before, so that a mistake shows as early as it can.
void train(const RecipeArguments &arguments, const std::optional<std::string> &stageFolder,
           bool profile) {
  recordStart();
  recipe::Settings settings = gatherSettings(arguments);
  recipe::Recipe recipe = settings.read();
  std::vector<DataSet> sets = findDataSets(recipe.run.data);
  runtime::checkOptions(recipe.run);
  if (stageFolder)
    checkStageFolder(*stageFolder);
  RunsOn runsOn = stageFolder ? RunsOn::AnyMachine : RunsOn::ThisMachine;
  CompileOptions options = chooseOptions(recipe, runsOn);

  Model model(recipe);
  noteIdleCluster(recipe);
  if (recipe.choosesLayout) {
    chooseLayout(settings, model.folder(), runsOn);
    options = chooseOptions(recipe = settings.read(), runsOn);
  }
  addConfig(options, recipe, model.folder());
  auto compileRecipe = [&] {
    options.lora = settings.read().lora;
    options.recipe = settings.toYaml(recipe::Phase::Compile);
    return compileThroughCache(options, recipe.run.modelOverrides, runsOn);
  };
  fs::path artifact = compileRecipe();

  model.fetch(recipe.run.init == runtime::Init::Pretrained && (!recipe.run.from || recipe.lora));
  settings.set("model", recipe::literalPath(model.folder().string()));
  inheritTemplate(settings, model);
  recipe = settings.read();
  std::optional<fs::path> continued = continuedCheckpoint(recipe.run, stageFolder.has_value());
  replaceDataPaths(settings, sets, [&](const DataSet &set) {
    return prepareSet(set, recipe, model.folder(), continued);
  });
  if (chooseTrainedTokens(settings, model))
    artifact = compileRecipe();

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

void compile(const RecipeArguments &arguments, const CompileArguments &own) {
  const std::optional<std::string> &output = own.output, &emit = own.emit;
  Instrumentation instrumentation = instrumentationFor(own);
  recipe::Settings settings = gatherSettings(arguments);
  recipe::Recipe recipe = settings.read();
  if (!output && !emit)
    throw InputError("add -o X.lfc to say where the artifact goes");
  CompileOptions options = chooseOptions(recipe, RunsOn::AnyMachine);
  Model model(recipe);
  if (output)
    checkOutputFile(*output, arguments.file, recipe, model.folder());
  noteIdleCluster(recipe);
  if (recipe.choosesLayout) {
    chooseLayout(settings, model.folder(), RunsOn::AnyMachine);
    options = chooseOptions(recipe = settings.read(), RunsOn::AnyMachine);
  }
  if (chooseTrainedTokens(settings, model))
    options.lora = (recipe = settings.read()).lora;
  addConfig(options, recipe, model.folder());
  options.recipe = recipe.run.recipe;

  if (!emit)
    compileTo(*output, options, RunsOn::AnyMachine, instrumentation);
  else if (output)
    publishFile(*output, emitStage(options, *emit, instrumentation));
  else
    fmt::print("{}", emitStage(options, *emit, instrumentation));
}

void prepare(const RecipeArguments &arguments, const std::optional<std::string> &output,
             int64_t show) {
  recipe::Settings settings = gatherSettings(arguments);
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

void plan(const RecipeArguments &arguments, size_t count, bool json) {
  recipe::Settings file = readRecipeFile(arguments), settings = withArguments(file, arguments);
  bool hadLayout = settings.choosesLayout() || file.isSet("devices") ||
                   std::ranges::any_of(recipe::allKeys(), [&](const recipe::Key &key) {
                     return key.name.starts_with("parallel.") && settings.isSet(key.name);
                   });
  if (!settings.choosesLayout())
    settings.openLayout();
  fmt::print("{}",
             describePlans(settings, Model(settings.read()).folder(), hadLayout, count, json));
}

void inspect(fs::path artifact, const std::optional<std::string> &cluster, bool json,
             const std::optional<std::string> &page) {
  if (std::error_code ignored; fs::is_directory(artifact, ignored))
    artifact /= stagedArtifactName;
  auto file = runtime::ArtifactFile::load(artifact);
  inspect::Facts facts(*file, cluster ? costs::ClusterFile::load(*cluster) : costs::ClusterFile());
  if (page)
    writePage(*page, describeAsPage(facts));
  else
    fmt::print("{}", json ? describeAsJson(facts) : describeAsTable(facts));
}

void report(const std::vector<std::string> &runs, const std::string &page) {
  std::vector<report::History> histories;
  histories.reserve(runs.size());
  for (const std::string &run : runs)
    histories.push_back(report::History::read(run));
  writePage(page, describeAsPage(histories));
}

} // namespace lfc::driver
