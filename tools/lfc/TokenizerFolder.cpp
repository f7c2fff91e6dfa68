#include "tools/lfc/TokenizerFolder.h"

#include "runtime/support/Cache.h"
#include "runtime/support/File.h"
#include "runtime/support/Json.h"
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

std::vector<int64_t> findStopIds(const fs::path &folder) {
  return parseJson(runPython({"stop-ids"}, requestText({{"model", folder}})), "the stop ids")
      .get<std::vector<int64_t>>();
}

} // namespace lfc::driver
