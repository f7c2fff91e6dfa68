#include "tools/lfc/TokenizerFolder.h"

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/support/Cache.h"
#include "runtime/support/File.h"
#include "runtime/support/Json.h"
#include "runtime/weights/Companions.h"
#include "tools/lfc/Process.h"

#include <nlohmann/json.hpp>

namespace lfc::driver {
namespace fs = std::filesystem;

fs::path tokenizerFolder(const fs::path &model, runtime::CompanionFiles files) {
  if (files == runtime::readCompanionFiles(model))
    return model;
  files["config.json"] = readFile(model / "config.json");
  CacheKey key;
  for (const auto &[name, contents] : files) {
    key.add(name);
    key.add(contents);
  }
  fs::path folder = cacheFolder("tokenizers") / key.name();
  for (const auto &[name, contents] : files)
    if (!isFile(folder / name) || readFile(folder / name) != contents)
      publishFile(folder / name, contents);
  return folder;
}

fs::path tokenizerOfRun(const recipe::Recipe &recipe, const fs::path &model,
                        const std::optional<fs::path> &continued) {
  const runtime::RunOptions &run = recipe.run;
  std::optional<fs::path> earlier = run.from ? run.from->checkpoint : run.loraInit;
  if (!recipe.lora || !earlier)
    return model;
  std::error_code ignored;
  fs::path adapter = continued.value_or(
      runtime::findModelFolder(fs::exists(*earlier, ignored) ? *earlier : run.output));
  if (!fs::is_directory(adapter, ignored)) // the runtime says what is missing
    return model;
  runtime::CompanionFiles files = runtime::readCompanionFiles(model, adapter);
  // As in its checkpoints, so that a resume finds its tokens in the cache.
  if (const auto &file = run.data.chatTemplate; file && isFile(*file))
    runtime::replaceTemplates(files, readFile(*file));
  return tokenizerFolder(model, files);
}

std::vector<int64_t> findStopIds(const fs::path &folder) {
  return parseJson(runPython({"stop-ids"}, requestText({{"model", folder}})), "the stop ids")
      .get<std::vector<int64_t>>();
}

} // namespace lfc::driver
