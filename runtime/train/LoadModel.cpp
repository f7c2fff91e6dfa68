#include "runtime/train/LoadModel.h"

#include "runtime/checkpoint/Checkpoint.h"
#include "runtime/ranks/Agreement.h"
#include "runtime/weights/AdapterFolder.h"
#include "runtime/weights/TensorFiles.h"

#include <fmt/ranges.h>

#include <cmath>

namespace lfc::runtime {
namespace {

Device *deviceOf(Stepper *stepper) { return stepper ? &stepper->device() : nullptr; }

void checkHasWeights(const fs::path &folder, Job &job) {
  if (folder.empty())
    throw Shared<InputError>(
        "init is `pretrained`, but no model folder is named; set model=FOLDER, "
        "or init=random for random weights");
  if (!hasModelWeights(folder, job))
    throw Shared<InputError>(
        "init is `pretrained`, but {} has no weights: neither model.safetensors nor "
        "model.safetensors.index.json; {}, or set init=random for random weights",
        folder.string(),
        isFile(folder / "pytorch_model.bin") ? "convert its pytorch_model.bin with save_pretrained"
                                             : "put them there");
}

void drawModel(const schema::Artifact &artifact, Stepper *stepper) {
  for (const schema::Bucket *bucket : *artifact.buckets())
    if (bucket->format() == schema::Format::NF4)
      throw Shared<InputError>("init is `random`, but lora.base is nf4, which quantizes weights as "
                               "they are loaded; set init=pretrained");
    else if (bucket->format() == schema::Format::MXFP4)
      throw Shared<InputError>(
          "init is `random`, but under `lora` this model's experts stay in the "
          "MXFP4 of its files; set init=pretrained, or "
          "model_overrides.quantization_config=null");
  if (!stepper)
    return;
  stepper->initialize();
  if (artifact.adapter())
    stepper->run("initialize_base");
}

bool holdsTrainedTokens(const TensorTable::Entry &entry) {
  return entry.name.ends_with(tokenRowsSuffix);
}

/// Trained tokens start from the base's rows.
void startTrainedTokens(const TensorTable &table, const TensorFiles &base, Device &device) {
  const schema::Artifact &artifact = *table.artifact;
  for (const TensorTable::Entry &entry : table.entries)
    if (holdsTrainedTokens(entry)) {
      std::string name = entry.parameter->name()->str();
      base.loadRows(entry, name.substr(0, name.size() - tokenRowsSuffix.size()) + ".weight",
                    trainedTokens(*artifact.adapter()), device);
    }
}

/// An adapter from another task has no head for this one, which then stays fresh. Likewise, tokens
/// that it did not train keep the base's rows.
TensorTable heldByAdapter(TensorTable table, const fs::path &folder, Job &job) {
  std::erase_if(table.entries, [&](const TensorTable::Entry &entry) {
    return (isNewTensor(*table.artifact, *entry.parameter) || holdsTrainedTokens(entry)) &&
           !adapterHolds(folder, entry.name, job);
  });
  return table;
}

} // namespace

std::string loadReference(const schema::Artifact &artifact, const fs::path &folder,
                          Stepper *stepper, Job &job) {
  TensorTable table = referenceWeights(artifact);
  if (artifact.adapter())
    table = heldByAdapter(std::move(table), folder, job);
  return hexadecimal(TensorFiles(folder, std::move(table), job).read(deviceOf(stepper)));
}

void checkAdapter(const schema::Adapter &compiled, const char *key, const fs::path &folder) {
  if (!isAdapterFolder(folder) || !hasSafetensors(folder, "adapter_model"))
    throw InputError("{}: {} is no PEFT folder, which has {} and adapter_model.safetensors", key,
                     folder.string(), adapterConfigFile);
  AdapterConfig found = readAdapterConfig(folder);
  if (!found.keyBeyondRecipes.empty())
    throw InputError("{}: {} has {}, which `lora` cannot express; merge it with `lfc export`, and "
                     "name the result as model",
                     key, folder.string(), found.keyBeyondRecipes);
  if (auto ids = found.trainedTokens(); !ids.empty() && ids != trainedTokens(compiled))
    throw InputError("{0}: {1} trains the tokens {2}, but this run {3}; set tokens.train='{2}'",
                     key, folder.string(), ids, trainedTokens(compiled));
  if (std::cmp_not_equal(found.rank, compiled.rank()) ||
      std::abs(found.alpha / compiled.alpha() - 1) > 1e-6)
    throw InputError("{0}: {1} has rank {2} and alpha {3}, but lora has {4} and {5}; set "
                     "lora.rank={2} lora.alpha={3}",
                     key, folder.string(), found.rank, found.alpha, compiled.rank(),
                     compiled.alpha());
}

void checkModelFolder(const schema::Artifact &artifact, const fs::path &folder, Job &job) {
  checkHasWeights(folder, job);
  std::ignore = TensorFiles(folder, modelWeights(artifact), job);
}

std::string hexadecimal(uint64_t fingerprint) { return fmt::format("{:016x}", fingerprint); }

bool hasModelWeights(const fs::path &folder, Job &job) {
  return holdsOnFirstRank(job, [&] { return !folder.empty() && hasSafetensors(folder, "model"); });
}

std::string loadModel(const schema::Artifact &artifact, const std::optional<fs::path> &folder,
                      Stepper *stepper, Job &job, SpareTensors *kept) {
  if (!folder) {
    drawModel(artifact, stepper);
    return "random";
  }
  checkHasWeights(*folder, job);
  TensorTable table = modelWeights(artifact);
  bool lacksSome = table.entries.size() < artifact.model()->parameters()->size();
  TensorFiles files(*folder, std::move(table), job);
  if (stepper && lacksSome)
    stepper->initialize();
  uint64_t fingerprint = files.read(deviceOf(stepper), artifact.adapter() ? nullptr : kept);
  verifyIfCheckpoint(*folder, job, fingerprint);
  if (stepper && artifact.adapter())
    together(job, [&] {
      startTrainedTokens(masterWeights(artifact), files, stepper->device());
      if (artifact.reference())
        startTrainedTokens(referenceWeights(artifact), files, stepper->device());
    });
  return hexadecimal(fingerprint);
}

bool adapterHolds(const fs::path &folder, const std::string &name, Job &job) {
  return holdsOnFirstRank(job,
                          [&] { return listSafetensors(folder, "adapter_model").contains(name); });
}

std::string loadAdapter(const schema::Artifact &artifact, const char *key, const fs::path &folder,
                        Stepper *stepper, Job &job) {
  onFirstRank(job, [&] { checkAdapter(*artifact.adapter(), key, folder); });
  TensorTable table = heldByAdapter(masterWeights(artifact), folder, job);
  if (artifact.objective() == schema::Objective::Reward) // which has no head over tokens
    table.ignoredSuffixes.emplace_back(tokenRowsSuffix);
  uint64_t fingerprint = TensorFiles(folder, std::move(table), job).read(deviceOf(stepper));
  verifyIfCheckpoint(folder, job, fingerprint);
  return hexadecimal(fingerprint);
}

} // namespace lfc::runtime
