#include "models/families/PublishedConfigs.h"
#include "runtime/artifact/ArtifactFile.h"
#include "runtime/support/Json.h"
#include "tools/lfc/Commands.h"
#include "tools/lfc/Compilation.h"
#include "tools/lfc/Tracing.h"
#include "tools/lib/compiler/ModelConfig.h"

namespace lfc::driver {
namespace {

/// The stored config has its overrides already, but for those that now say what it means.
std::string configOf(const runtime::ArtifactSource &old, const recipe::Recipe &recipe) {
  json config = parseJson(old.config, "config.json");
  const json changes = parseJson(recipe.run.modelOverrides, "model_overrides");
  for (const json &variant : models::variantsOf(config))
    for (const auto &item : variant.items())
      if (changes.contains(item.key()))
        config[item.key()] = changes[item.key()];
  return dumpJson(config);
}

} // namespace

void upgradeCommand(CommandLine &line) {
  std::string given;
  std::vector<std::string> overrides;
  line.examples("  lfc upgrade staged");
  line.option("ARTIFACT", given, "X.lfc, or a staged folder")->required();
  line.option("KEY=VALUE", overrides, "Recipe keys, such as a path that has moved");
  line.parse();

  fs::path artifact = artifactAt(given);
  auto old = runtime::ArtifactSource::load(artifact);
  if (old.version == static_cast<uint32_t>(schema::FormatVersion::Current)) {
    fmt::print(stderr, "{} has the current format already\n", artifact.string());
    return;
  }
  fs::path kept = fmt::format("{}.v{}", artifact.string(), old.version);
  std::string bytes = readFile(artifact);
  if (fs::exists(kept) && readFile(kept) != bytes)
    throw InputError("the old artifact would be kept as {}, but that is another file; move it",
                     kept.string());

  recipe::Settings settings(artifact.stem().string());
  settings.addText(old.recipe, artifact.string());
  // One from a staged folder has no run-time keys.
  std::optional<recipe::Phase> stored;
  if (!settings.isSet("output"))
    stored = recipe::Phase::Compile;
  // What was found on the machine that compiled it must not be found anew on this one.
  std::vector<std::string> found = {"precision=" + old.precision};
  const recipe::Recipe earlier = settings.read();
  if (earlier.target == "auto" || earlier.target == "cpu")
    found.push_back("target=" + old.target);
  if (earlier.objective.task == models::Task::Dpo && !settings.isSet("dpo.dropout"))
    found.emplace_back("dpo.dropout=true"); // as format 1 trained
  settings.addArguments(found);
  settings.addArguments(overrides);

  const recipe::Recipe recipe = settings.read();
  CompileOptions options = chooseOptions(recipe, RunsOn::AnyMachine);
  options.givenConfig = configOf(old, recipe);
  options.config = correctedConfig(options.givenConfig, recipe.run.modelOverrides);
  options.configPath = artifact.string() + "'s config.json";
  addTraces(options, recipe, recipe.run.model);
  options.recipe = settings.toYaml(stored);
  publishFile(kept, bytes);
  compileTo(artifact, options, RunsOn::AnyMachine);
  fmt::print(stderr, "upgraded {}; the old one is {}\n", artifact.string(), kept.string());
}

} // namespace lfc::driver
