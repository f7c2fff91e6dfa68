// `lfc models`.

#include "models/families/Families.h"
#include "runtime/support/Json.h"
#include "tools/lfc/Commands.h"
#include "tools/lfc/Compilation.h"
#include "tools/lfc/Model.h"
#include "tools/lib/compiler/ModelConfig.h"

namespace lfc::driver {
namespace {

void listFamilies() {
  fmt::print("| `model_type` | What it is | Checked against |\n|---|---|---|\n");
  for (const models::Family &family : models::families())
    fmt::print("| `{}` | {} | {} |\n", family.modelType, family.summary,
               family.reference == models::Family::Reference::Transformers ? "transformers"
                                                                           : "a PyTorch model");
}

/// It goes as far as training would before it compiles.
std::string verdictOn(const recipe::Recipe &recipe, const fs::path &folder) try {
  CompileOptions options;
  addConfig(options, recipe, folder);
  vocabularyOf(options);
  const auto type = parseJson(options.config, "config.json").value("model_type", "");
  if (options.traces.model.empty())
    return fmt::format("native: {}. {}", type, models::findFamily(type)->summary);
  bool hasCode = !parseJson(options.traces.model, "the trace").at("code").is_null();
  return fmt::format("imported: {}, from {}. On a small copy its predictions and gradients are "
                     "PyTorch's",
                     type, hasCode ? "the folder's own Python" : "transformers");
} catch (const InputError &error) {
  return fmt::format("unsupported: {}", error.what());
}

} // namespace

void modelsCommand(CommandLine &line) {
  std::optional<std::string> name;
  std::vector<std::string> overrides;
  line.examples("  lfc models | grep -i experts\n"
                "  lfc models HuggingFaceTB/SmolLM2-135M\n"
                "  lfc models my-model trust_remote_code=true");
  line.option("MODEL", name, "A folder or a hub name: say how lfc would handle it");
  line.option("SETTINGS", overrides, "KEY=VALUE: frontend, trust_remote_code or model_overrides");
  line.parse();
  if (!name)
    return listFamilies();
  recipe::Settings settings("models");
  overrides.push_back(pathSetting("model", *name));
  settings.addArguments(overrides);
  const recipe::Recipe recipe = settings.read();
  fmt::print("{}\n", verdictOn(recipe, Model(recipe).folder()));
}

} // namespace lfc::driver
