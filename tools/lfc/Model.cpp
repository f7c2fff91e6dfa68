#include "tools/lfc/Model.h"

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/support/Error.h"
#include "runtime/weights/AdapterFolder.h"
#include "tools/lfc/Process.h"

namespace lfc::driver {
namespace fs = std::filesystem;

Model::Model(const recipe::Recipe &recipe)
    : hubName(recipe.hubName), localFolder(runtime::findModelFolder(recipe.run.model)) {
  if (localFolder.empty())
    throw InputError("model is not set; add `model: FOLDER` or a hub name to the recipe, or "
                     "model=... to the command");
  if (hubName) {
    try {
      localFolder = runPython({"fetch-config", *hubName});
    } catch (const InputError &error) {
      throw InputError("model: there is no folder {}, and {}", localFolder.string(), error.what());
    }
  }
  if (runtime::isAdapterFolder(localFolder) && !isFile(localFolder / "config.json"))
    throw InputError(
        "model: {} is an adapter; name its base as model and it as lora.init, or merge "
        "the two with `lfc export`",
        localFolder.string());
  std::error_code ignored;
  if (!fs::is_directory(localFolder, ignored))
    throw InputError("model: {} {}; it must be a folder with a config.json, or a hub name",
                     localFolder.string(),
                     fs::exists(localFolder, ignored) ? "is a file" : "does not exist");
}

void Model::fetch(bool weights) const {
  // The hub's cache names a snapshot's folder after its commit.
  if (hubName)
    runPython({weights ? "fetch-all" : "fetch-tokenizer", *hubName, localFolder.filename()});
}

} // namespace lfc::driver
