
#include "runtime/checkpoint/RunFolder.h"
#include "runtime/support/Json.h"
#include "runtime/weights/Safetensors.h"
#include "tools/lfc/Process.h"
#include "tools/lfc/Tokenizer.h"
#include "tools/lib/export/TensorNames.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace lfc::driver {
namespace {

using Ids = std::vector<int64_t>;

/// Of the adapter or run there, if there is one.
std::optional<Ids> tokensAt(const fs::path &path) {
  fs::path folder = runtime::findModelFolder(path);
  if (!runtime::isAdapterFolder(folder))
    return std::nullopt;
  return runtime::readAdapterConfig(folder).trainedTokens();
}

/// A resume passes over damaged checkpoints, so this does too.
std::optional<Ids> tokensOfRun(const fs::path &output) {
  std::error_code ignored;
  for (const fs::path &entry : fs::directory_iterator(output, ignored))
    try {
      if (runtime::findCheckpoint(entry) == entry)
        if (std::optional<Ids> ids = tokensAt(entry))
          return ids;
    } catch (const InputError &) {
      continue;
    }
  return std::nullopt;
}

bool adaptsHead(const Lora &lora) {
  return std::ranges::any_of(lora.targets, [](const std::string &target) {
    return std::ranges::any_of(exporter::headNames, [&](const char *head) {
      return fmt::format(".{}", head).ends_with("." + target + ".weight");
    });
  });
}

Ids findUnlearntStops(const recipe::Recipe &recipe, const fs::path &model) {
  models::Task task = recipe.objective.dataTask();
  const fs::path tokenizer = tokenizerOfRun(recipe, model);
  if ((task != models::Task::Sft && task != models::Task::Dpo) || adaptsHead(*recipe.lora) ||
      recipe.run.init != runtime::Init::Pretrained || !isFile(tokenizer / "tokenizer.json") ||
      !runtime::hasSafetensors(model, "model"))
    return {};
  runtime::CompanionFiles files = runtime::readCompanionFiles(tokenizer);
  if (const auto &file = recipe.run.data.chatTemplate; file && isFile(*file))
    runtime::replaceTemplates(files, readFile(*file));
  Ids ids = exporter::findUnlearntTokens(model, findStopIds(tokenizerFolder(model, files)));
  if (!ids.empty())
    fmt::print(
        stderr,
        "note: the base never learnt the stop tokens {}, so their embeddings train beside the "
        "adapter; tokens.train sets which do\n",
        ids);
  return ids;
}

Ids chooseIds(const recipe::Recipe &recipe, const Model &model) {
  const runtime::RunOptions &run = recipe.run;
  if (!recipe.choosesTokens) {
    model.fetch(/*weights=*/false);
    json request = {{"model", tokenizerOfRun(recipe, model.folder())},
                    {"tokens", recipe.namedTokens}};
    return parseJson(askPython("token-ids", request), "the ids").get<Ids>();
  }
  if (std::optional<Ids> ids = tokensOfRun(run.output))
    return *ids;
  if (run.from)
    return tokensAt(run.from->checkpoint).value_or(Ids());
  for (const std::optional<fs::path> &adapter : {run.loraInit, run.reference})
    if (Ids ids = adapter ? tokensAt(*adapter).value_or(Ids()) : Ids(); !ids.empty())
      return ids;
  return findUnlearntStops(recipe, model.folder());
}

} // namespace

bool chooseTrainedTokens(CompileOptions &options, recipe::Settings &settings, const Model &model) {
  const recipe::Recipe recipe = settings.read();
  if (!recipe.lora || (!recipe.choosesTokens && recipe.namedTokens.empty()))
    return false;
  Ids ids = chooseIds(recipe, model);
  if (ids.empty())
    return false;
  settings.addArguments({fmt::format("tokens.train={}", ids)});
  options.lora = settings.read().lora;
  return true;
}

} // namespace lfc::driver
