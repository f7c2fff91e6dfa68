#include "runtime/train/FrozenModels.h"

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/ranks/Agreement.h"
#include "runtime/support/Json.h"
#include "runtime/train/LoadModel.h"
#include "runtime/weights/ModelFolder.h"
#include "runtime/weights/TensorFiles.h"

#include <nlohmann/json.hpp>

namespace lfc::runtime {
namespace {

/// Added tokens do not count, as a base and its tuned models differ in those.
json vocabularyIn(const fs::path &folder) {
  const fs::path file = folder / "tokenizer.json";
  return isFile(file) ? readJsonObject(file).value("/model/vocab"_json_pointer, json()) : json();
}

class FrozenLoader : RunContext {
public:
  FrozenLoader(const RunContext &context, Stepper *target, const Settings &saved)
      : RunContext(context), starting(context), target(target), saved(saved) {}

  Settings load() && {
    if (artifact.teacher())
      found["distill.teacher"] = loadTeacher();
    if (artifact.reference())
      found["grpo.beta (its reference)"] = loadStart();
    return std::move(found);
  }

private:
  /// A run's folder stands for ever newer checkpoints. So the one that this run began with is
  /// noted, kept from being pruned, and taken again.
  fs::path ownCheckpointFor(const fs::path &folder) {
    constexpr const char *key = "frozen model (its checkpoint)";
    if (!holdsOnFirstRank(job, [&] { return Checkpoint::isAt(folder); }))
      return folder;
    const fs::path real = askFirstRank(job, [&] { return fs::canonical(folder).string(); });
    if (auto name = saved.find(key); name != saved.end()) {
      fs::path first = real.parent_path() / name->second;
      if (first == real || !starting.isThere(first))
        return folder;
      log.note("the run goes on with {}, which it began with", first.string());
      return first;
    }
    found[key] = real.filename();
    if (target && !options.checkpoint.never())
      onFirstRank(job, [&] {
        try {
          keepCheckpoint(real);
        } catch (const RunError &error) {
          log.note("warning: {}, so its own run may prune it, and this one could not resume",
                   error.what());
        }
      });
    return folder;
  }

  std::string loadTeacher() {
    const fs::path folder = ownCheckpointFor(starting.locateModel(options.teacher));
    if (!hasModelWeights(folder, job))
      throw Shared<InputError>(
          "distill.teacher: {} has no model.safetensors, whole or in shards; name "
          "a model's folder, or merge an adapter with `lfc export`",
          folder.string());
    uint64_t fingerprint = TensorFiles(folder, teacherWeights(artifact), job)
                               .read(target ? &target->device() : nullptr);
    verifyIfCheckpoint(folder, job, fingerprint);
    return hexadecimal(fingerprint);
  }

  std::string loadStart() try {
    fs::path folder = options.model;
    if (options.from)
      folder = starting.phaseCheckpoint().path();
    else if (options.loraInit)
      folder = starting.locateModel(*options.loraInit);
    else if (artifact.adapter()) // whose frozen copy starts out as zeros
      return "the base";
    else if (options.init == Init::Random)
      throw Shared<InputError>("init is `random`");
    return loadReference(artifact, ownCheckpointFor(folder), target, job);
  } catch (const InputError &error) {
    throw Shared<InputError>(
        "grpo.beta is above 0, which needs the starting weights in their folder, "
        "but {}. To go without the KL term, set grpo.beta=0",
        error.what());
  }

  const StartingModel starting;
  Stepper *target;
  const Settings &saved;
  Settings found;
};

} // namespace

void checkTeacher(const schema::Model &teacher, const RunOptions &options) {
  const fs::path folder = findModelFolder(options.teacher);
  if (folder.empty() || !isFile(folder / "config.json"))
    throw InputError("distill.teacher is {}, but must be a model's folder, with its config.json",
                     folder.empty() ? "not set" : folder.string());
  try {
    checkModelConfig(folder, "{}", teacher);
  } catch (const InputError &error) {
    throw InputError("distill.teacher: {}", error.what());
  }
  if (json ours = vocabularyIn(options.model), theirs = vocabularyIn(folder);
      !ours.is_null() && !theirs.is_null() && ours != theirs)
    throw InputError(
        "distill.teacher: the tokenizer.json of {} has another vocabulary than that of "
        "{}; choose a teacher with the same one",
        folder.string(), options.model.string());
}

Settings loadFrozenModels(const RunContext &context, Stepper *target, const Settings &saved) {
  return FrozenLoader(context, target, saved).load();
}

} // namespace lfc::runtime
