#include "runtime/train/FrozenModels.h"

#include "runtime/checkpoint/RunFolder.h"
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

std::string loadTeacher(const RunContext &context, Stepper *target) {
  const fs::path folder = StartingModel(context).locateModel(context.options.teacher);
  if (!hasModelWeights(folder, context.job))
    throw Shared<InputError>(
        "distill.teacher: {} has no model.safetensors, whole or in shards; name "
        "a model's folder, or merge an adapter with `lfc export`",
        folder.string());
  uint64_t fingerprint = TensorFiles(folder, teacherWeights(context.artifact), context.job)
                             .read(target ? &target->device() : nullptr);
  verifyIfCheckpoint(folder, context.job, fingerprint);
  return hexadecimal(fingerprint);
}

std::string loadStartAsReference(const RunContext &context, Stepper *target) try {
  const RunOptions &options = context.options;
  const StartingModel starting(context);
  if (options.from)
    return loadReference(context.artifact, starting.phaseCheckpoint().path(), target, context.job);
  if (context.artifact.adapter()) // whose frozen copy starts out as zeros
    return options.loraInit
               ? loadReference(context.artifact, starting.locateModel(*options.loraInit), target,
                               context.job)
               : "the base";
  if (options.init == Init::Random)
    throw Shared<InputError>("init is `random`");
  return loadReference(context.artifact, options.model, target, context.job);
} catch (const InputError &error) {
  throw Shared<InputError>(
      "grpo.beta is above 0, which needs the starting weights in their folder, "
      "but {}. To go without the KL term, set grpo.beta=0",
      error.what());
}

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

Settings loadFrozenModels(const RunContext &context, Stepper *target) {
  Settings found;
  if (context.artifact.teacher())
    found["distill.teacher"] = loadTeacher(context, target);
  if (context.artifact.reference())
    found["grpo.beta (its reference)"] = loadStartAsReference(context, target);
  return found;
}

} // namespace lfc::runtime
