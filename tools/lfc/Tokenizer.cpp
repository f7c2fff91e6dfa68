#include "tools/lfc/Tokenizer.h"

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/support/Json.h"
#include "tools/lfc/Process.h"

namespace lfc::driver {
namespace {

/// The weights that a run goes on from, if any. Where they are gone, its own checkpoints stand in.
std::optional<fs::path> earlierFolder(const runtime::RunOptions &run) {
  std::optional<fs::path> earlier = run.from ? run.from->checkpoint : run.loraInit;
  if (std::error_code ignored; earlier)
    return runtime::findModelFolder(fs::exists(*earlier, ignored) ? *earlier : run.output);
  return std::nullopt;
}

} // namespace

fs::path tokenizerFolder(const fs::path &model, runtime::CompanionFiles files) {
  if (files == runtime::readCompanionFiles(model))
    return model;
  files["config.json"] = readFile(model / "config.json");
  CacheKey key;
  addFiles(key, files);
  fs::path folder = cacheFolder("tokenizers") / key.name();
  for (const auto &[name, contents] : files)
    if (!isFile(folder / name) || readFile(folder / name) != contents)
      publishFile(folder / name, contents);
  return folder;
}

fs::path tokenizerOfRun(const recipe::Recipe &recipe, const fs::path &model,
                        const std::optional<fs::path> &continued) {
  const runtime::RunOptions &run = recipe.run;
  std::optional<fs::path> earlier = recipe.lora ? earlierFolder(run) : std::nullopt;
  fs::path adapter = earlier ? continued.value_or(*earlier) : fs::path();
  if (std::error_code ignored; !fs::is_directory(adapter, ignored))
    return model; // the runtime says what is missing
  runtime::CompanionFiles files = runtime::readCompanionFiles(model, adapter);
  // As in its checkpoints, so that a resume finds its tokens in the cache.
  if (const auto &file = run.data.chatTemplate; file && isFile(*file))
    runtime::replaceTemplates(files, readFile(*file));
  return tokenizerFolder(model, files);
}

std::vector<int64_t> findStopIds(const fs::path &folder) {
  return parseJson(askPython("stop-ids", {{"model", folder}}), "the stop ids")
      .get<std::vector<int64_t>>();
}

void inheritTemplate(recipe::Settings &settings, const Model &model) {
  constexpr const char *name = "chat_template.jinja";
  const recipe::Recipe recipe = settings.read();
  if (recipe.lora || recipe.run.data.chatTemplate ||
      recipe.objective.task == models::Task::Pretrain)
    return;
  fs::path own = model.folder() / name;
  fs::path file = earlierFolder(recipe.run).value_or(model.folder()) / name;
  if (!isFile(file) || (isFile(own) && readFile(own) == readFile(file)))
    return;
  fmt::print(stderr, "note: data.template is not set, so it is the earlier run's, {}\n",
             file.string());
  settings.set("data.template", recipe::literalPath(file.string()));
}

} // namespace lfc::driver
