#include "runtime/train/StartingModel.h"

#include "runtime/ranks/Agreement.h"
#include "runtime/train/LoadModel.h"
#include "runtime/train/Settings.h"
#include "runtime/weights/AdapterFolder.h"

namespace lfc::runtime {

std::optional<fs::path> StartingModel::locateCheckpoint(const fs::path &path) const {
  std::string found = askFirstRank(job, [&] { return findCheckpoint(path).value_or("").string(); });
  return found.empty() ? std::nullopt : std::optional<fs::path>(found);
}

fs::path StartingModel::locateModel(const fs::path &path) const {
  return askFirstRank(job, [&] { return findModelFolder(path).string(); });
}

bool StartingModel::isThere(const fs::path &folder) const {
  return holdsOnFirstRank(job, [&] {
    std::error_code ignored;
    return fs::exists(folder, ignored);
  });
}

Checkpoint StartingModel::phaseCheckpoint() const {
  std::optional<fs::path> path = locateCheckpoint(options.from->checkpoint);
  if (!path)
    throw Shared<InputError>(
        "from.checkpoint: {} is neither a checkpoint nor a run's folder that has "
        "one; to start from any other Hugging Face folder, name it as `model`",
        options.from->checkpoint.string());
  Checkpoint checkpoint(*path, job);
  Settings saved = checkpoint.state().fixed;
  bool wasAdapter = saved.contains("lora") && saved["lora"] != "none";
  if (wasAdapter && !artifact.adapter())
    throw Shared<InputError>(
        "from.checkpoint: {} is an adapter, but lora is none; set `lora` as it "
        "was, or merge it with `lfc export` and name that as `model`",
        path->string());
  if (wasAdapter != (artifact.adapter() != nullptr) ||
      (saved["task"] == "reward") != (artifact.objective() == schema::Objective::Reward))
    throw Shared<InputError>("from.checkpoint: {} does not have the tensors that this run trains; "
                             "leave `from` out, and name it as `{}`",
                             path->string(), wasAdapter ? loraInitKey : "model");
  if (wasAdapter)
    onFirstRank(job, [&] { checkAdapter(*artifact.adapter(), "from.checkpoint", *path); });
  return checkpoint;
}

std::string StartingModel::loadOwnModel(Stepper *target, SpareTensors *kept) const {
  return loadModel(artifact,
                   options.init == Init::Random ? std::nullopt : std::optional(options.model),
                   target, job, kept);
}

Settings StartingModel::load(Stepper *target, SpareTensors *kept) const {
  Settings found;
  if (artifact.adapter() || !options.from)
    found[artifact.adapter() ? baseKey : startingWeightsKey] = loadOwnModel(target, kept);
  if (options.from) {
    Checkpoint checkpoint = phaseCheckpoint();
    checkpoint.loadWeights(artifact, target ? &target->device() : nullptr, kept);
    found[startingWeightsKey] = hexadecimal(checkpoint.fingerprints().weights);
  } else if (artifact.adapter()) {
    found[loraInitKey] = options.loraInit ? loadAdapter(artifact, loraInitKey,
                                                        locateModel(*options.loraInit), target, job)
                                          : "none";
  }
  return found;
}

void StartingModel::checkBase(const char *key, const fs::path &folder) const {
  if (options.init == Init::Pretrained && holdsOnFirstRank(job, [&] {
        return isAdapterFolder(folder) && !readAdapterConfig(folder).mayBelongTo(options.model);
      }))
    throw Shared<InputError>("{}: {} was trained on other weights than those in {}; name its base "
                             "as `model`, or remove its lfc_base.json to put it on these",
                             key, folder.string(), options.model.string());
}

void StartingModel::checkAdapterAndHead() const {
  if (options.from)
    return checkBase("from.checkpoint", phaseCheckpoint().path());
  fs::path adapter = options.loraInit ? locateModel(*options.loraInit) : "";
  if (options.loraInit)
    checkBase(loraInitKey, adapter);
  for (const flatbuffers::String *name : *artifact.model()->new_tensors())
    if (!options.loraInit ||
        !adapterHolds(adapter, fmt::format("{}{}", adapterPrefix, name->string_view()), job))
      log.note("the model is no reward model yet, so {} is new", name->string_view());
}

Settings StartingModel::origin() const {
  Settings found;
  if (options.from)
    found = phaseOrigin(options.from->checkpoint);
  else if (!artifact.adapter() &&
           (options.init == Init::Random || hasModelWeights(options.model, job)))
    found[startingWeightsKey] = loadOwnModel(nullptr);
  else if (artifact.adapter() && !options.loraInit)
    found[loraInitKey] = "none";
  else if (artifact.adapter() && isThere(*options.loraInit))
    found[loraInitKey] =
        loadAdapter(artifact, loraInitKey, locateModel(*options.loraInit), nullptr, job);
  if (found.empty())
    log.note("the starting weights are gone, so they are not compared with the checkpoint's");
  return found;
}

Settings StartingModel::phaseOrigin(const fs::path &source) const try {
  std::optional<fs::path> path = locateCheckpoint(source);
  if (!path)
    return {};
  Checkpoint checkpoint(*path, job);
  if (*path == source)
    return {{startingWeightsKey, hexadecimal(checkpoint.fingerprints().weights)}};
  // A run's newest weights change as it goes on.
  return {{sourceRunKey, hexadecimal(runIdentity(checkpoint.state()))}};
} catch (const DamagedCheckpoint &error) {
  log.note("warning: {}", error.what());
  return {};
}

} // namespace lfc::runtime
