#include "tools/lfc/Trained.h"

#include "runtime/checkpoint/Checkpoint.h"
#include "runtime/checkpoint/RunFolder.h"
#include "runtime/support/Error.h"
#include "runtime/train/Train.h"
#include "tools/lfc/Compilation.h"
#include "tools/lfc/Model.h"

namespace lfc::driver {
namespace fs = std::filesystem;
namespace {

fs::path fetchModel(const std::string &name, bool needsWeights) {
  recipe::Settings settings("model");
  settings.addArguments({"model=" + recipe::toYaml(recipe::literalPath(name))});
  Model model(settings.read());
  model.fetch(needsWeights);
  if (needsWeights)
    runtime::verifyIfCheckpoint(model.folder(), runtime::soleJob());
  return model.folder();
}

} // namespace

TrainedModel::TrainedModel(const std::string &name, const std::optional<std::string> &base,
                           bool needsWeights) {
  fs::path own = fs::absolute(runtime::findTrainedFolder(name));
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
  if (!needsWeights || adapter.mayBelongTo(folder))
    return;
  std::string finding =
      fmt::format("{} was trained on other weights than those in {}", name, folder.string());
  if (!base)
    throw InputError("{}; name its base, or the model to put it on, with --base MODEL", finding);
  fmt::print(stderr, "warning: {}\n", finding);
}

} // namespace lfc::driver
