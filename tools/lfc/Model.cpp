#include "tools/lfc/Model.h"

#include "runtime/checkpoint/Checkpoint.h"
#include "runtime/checkpoint/RunFolder.h"
#include "runtime/train/Train.h"
#include "tools/lfc/Process.h"
#include "tools/lfc/Tracing.h"

namespace lfc::driver {

fs::path fetchModel(const std::string &name, bool needsWeights) {
  recipe::Settings settings("model");
  settings.addArguments({pathSetting("model", name)});
  Model model(settings.read());
  model.fetch(needsWeights);
  if (needsWeights)
    runtime::verifyIfCheckpoint(model.folder(), runtime::soleJob());
  return model.folder();
}

Model::Model(const char *key, const fs::path &folder, std::optional<std::string> name)
    : hubName(std::move(name)), localFolder(runtime::findModelFolder(folder)) {
  if (localFolder.empty())
    throw InputError("{0} is not set; add `{0}: FOLDER` or a hub name to the recipe, or {0}=... to "
                     "the command",
                     key);
  if (hubName) {
    try {
      localFolder = runPython({"fetch-config", *hubName});
    } catch (const InputError &error) {
      throw InputError("{}: there is no folder {}, and {}", key, localFolder.string(),
                       error.what());
    }
  }
  if (runtime::isAdapterFolder(localFolder) && !isFile(localFolder / "config.json"))
    throw InputError(
        "{}: {} is an adapter; {}merge it and its base with `lfc export`", key,
        localFolder.string(),
        std::string_view(key) == "model" ? "name its base as model and it as lora.init, or " : "");
  std::error_code ignored;
  if (!fs::is_directory(localFolder, ignored))
    throw InputError("{}: {} {}; it must be a folder with a config.json, or a hub name", key,
                     localFolder.string(),
                     fs::exists(localFolder, ignored) ? "is a file" : "does not exist");
}

void Model::fetch(bool weights) const {
  // The hub's cache names a snapshot's folder after its commit.
  if (hubName)
    runPython({weights ? "fetch-all" : "fetch-tokenizer", *hubName, localFolder.filename()});
}

TrainedModel::TrainedModel(const std::string &name, const std::optional<std::string> &base,
                           bool needsWeights) {
  fs::path own = fs::absolute(runtime::findTrainedFolder(name));
  trace = [own](const std::string &config) { return traceModel(config, {}, own); };
  runtime::checkNeedsNoGraph(own);
  if (!runtime::isAdapterFolder(own)) {
    if (base)
      throw InputError("--base is for an adapter, but {} is a whole model; leave it out", name);
    folder = fetchModel(name, needsWeights);
    return;
  }
  runtime::verifyIfCheckpoint(own, runtime::soleJob());
  adapterFolder = own;
  adapter = runtime::readAdapterConfig(own);
  if (adapter.baseSample == "random")
    throw InputError("{} was trained with init=random, so its base is in no folder", name);
  if (!base && adapter.base.empty())
    throw InputError("{} does not say which model it adapts; add --base MODEL", name);
  try {
    folder = fetchModel(base.value_or(adapter.base), needsWeights);
  } catch (const InputError &error) {
    throw InputError("{} is an adapter, and needs its base, which --base MODEL names: {}", name,
                     error.what());
  }
  runtime::checkNeedsNoGraph(folder);
  if (!needsWeights || adapter.mayBelongTo(folder))
    return;
  std::string finding =
      fmt::format("{} was trained on other weights than those in {}", name, folder.string());
  if (!base)
    throw InputError("{}; name its base, or the model to put it on, with --base MODEL", finding);
  fmt::print(stderr, "warning: {}\n", finding);
}

} // namespace lfc::driver
