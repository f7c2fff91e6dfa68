#include "runtime/checkpoint/Checkpoint.h"

#include "runtime/ranks/Agreement.h"
#include "runtime/support/Hash.h"
#include "runtime/support/Json.h"
#include "runtime/weights/AdapterFolder.h"
#include "runtime/weights/Companions.h"
#include "runtime/weights/Placement.h"
#include "runtime/weights/TensorFiles.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <charconv>

namespace fs = std::filesystem;
using nlohmann::json;

namespace lfc::runtime {
namespace {

constexpr const char *stateFile = "lfc_state.json", *checksumKey = "checksum";

constexpr std::array<std::pair<const char *, uint64_t Position::*>, 5> positionFields{{
    {"step", &Position::step},
    {"updates", &Position::updates},
    {"row", &Position::sequence},
    {"first_row", &Position::firstSequence},
    {"tokens", &Position::tokens},
}};

/// Runs `read`, and takes bad input that it finds for damage to the checkpoint. All ranks must
/// find the same.
template <typename Read>
auto orDamaged(const fs::path &folder, Read read) {
  try {
    return read();
  } catch (const InputError &error) {
    throw DamagedCheckpoint("{} does not load: {}", folder.string(), error.what());
  }
}

InputError invalidField(const char *key) {
  return InputError("{} has no valid {}", stateFile, key);
}

uint64_t readCount(json &state, const char *key) {
  if (!state[key].is_number_unsigned() || state[key].get<int64_t>() < 0)
    throw invalidField(key);
  return state[key];
}

uint64_t readFingerprint(json &state, const char *key) {
  std::string text = state[key].is_string() ? state[key].get<std::string>() : "";
  uint64_t value = 0;
  const char *end = text.data() + text.size();
  if (text.size() != 16 || std::from_chars(text.data(), end, value, 16).ptr != end)
    throw invalidField(key);
  return value;
}

Settings readSettings(json &state, const char *key) {
  if (!state[key].is_object() || !std::ranges::all_of(state[key], &json::is_string))
    throw invalidField(key);
  return state[key].get<Settings>();
}

/// Of the values, so that the file's layout does not count.
uint64_t stateChecksum(json state) {
  state.erase(checksumKey);
  return hashText(dumpJson(state));
}

RunState readRunState(json &state) {
  // The first release wrote none.
  if (state.contains(checksumKey) && readFingerprint(state, checksumKey) != stateChecksum(state))
    throw InputError("{} has changed since it was saved", stateFile);
  RunState result;
  for (auto [key, field] : positionFields)
    result.position.*field = readCount(state, key);
  if (result.position.firstSequence > result.position.sequence)
    throw invalidField("first_row");
  if (!state["config"].is_object())
    throw invalidField("config");
  result.config = dumpJson(state["config"]);
  result.fixed = readSettings(state, "fixed");
  result.adjustable = readSettings(state, "adjustable");
  if (state.contains("rollouts") && !state["rollouts"].is_string())
    throw invalidField("rollouts");
  result.rollouts = state.value("rollouts", "");
  return result;
}

std::string stateText(const RunState &runState, uint64_t weights, uint64_t optimizer) {
  json state = {{"format_version", checkpointFormatVersion},
                {"config", parseJson(runState.config, "config.json")},
                {"fixed", runState.fixed},
                {"adjustable", runState.adjustable},
                {"weights_fingerprint", fmt::format("{:016x}", weights)},
                {"optimizer_fingerprint", fmt::format("{:016x}", optimizer)}};
  for (auto [key, field] : positionFields)
    state[key] = runState.position.*field;
  if (!runState.rollouts.empty())
    state["rollouts"] = runState.rollouts;
  state[checksumKey] = fmt::format("{:016x}", stateChecksum(state));
  return dumpJson(state, 2) + "\n";
}

InputError changedTensors(const fs::path &folder) {
  return InputError("the tensors in {} have changed since they were saved", folder.string());
}

void loadTensors(const fs::path &folder, const TensorTable &table, uint64_t fingerprint,
                 Device *device, Job &job, SpareTensors *kept = nullptr) {
  if (TensorFiles(folder, table, job).read(device, kept) != fingerprint)
    throw changedTensors(folder);
}

uint64_t hashStored(const fs::path &folder, const std::string &stem, int share, int shares) {
  uint64_t sum = 0;
  for (int number = 0; const auto &stored : listSafetensors(folder, stem)) {
    if (number++ % shares != share)
      continue;
    if (stored.second.type != "F32")
      throw InputError("{} in {} is no longer f32", stored.first, folder.string());
    sum += hashTensor(stored.first, stored);
  }
  return sum;
}

} // namespace

Checkpoint::Checkpoint(fs::path path, Job &job) : folder(std::move(path)), job(job) {
  json state = orDamaged(folder, [&] {
    return parseJson(
        askFirstRank(job, [&] { return dumpJson(readJsonObject(folder / stateFile)); }), stateFile);
  });
  uint64_t version = orDamaged(folder, [&] { return readCount(state, "format_version"); });
  if (version > checkpointFormatVersion)
    throw Shared<InputError>(
        "{} has checkpoint format version {}, but this lfc reads versions up to {}; "
        "use a newer lfc",
        folder.string(), version, checkpointFormatVersion);
  orDamaged(folder, [&] {
    runState = readRunState(state);
    recorded.weights = readFingerprint(state, "weights_fingerprint");
    recorded.optimizer = readFingerprint(state, "optimizer_fingerprint");
    onFirstRank(job, [&] {
      readJsonObject(folder / (isAdapterFolder(folder) ? adapterConfigFile : "config.json"));
    });
  });
}

bool Checkpoint::isAt(const fs::path &folder) { return isFile(folder / stateFile); }

bool Checkpoint::hasOptimizer() const {
  return holdsOnFirstRank(job, [&] { return hasSafetensors(folder / optimizerFolder, "state"); });
}

void Checkpoint::loadWeights(const schema::Artifact &artifact, Device *device,
                             SpareTensors *kept) const {
  orDamaged(folder, [&] {
    loadTensors(folder, masterWeights(artifact), recorded.weights, device, job, kept);
  });
}

void Checkpoint::loadOptimizer(const schema::Artifact &artifact, Device *device) const {
  orDamaged(folder, [&] {
    loadTensors(folder / optimizerFolder, optimizerState(artifact), recorded.optimizer, device,
                job);
  });
}

void Checkpoint::verifyWeights() const {
  orDamaged(folder, [&] {
    bool isAdapter = holdsOnFirstRank(job, [&] { return isAdapterFolder(folder); });
    int shares = std::min(job.size(), mostAuditors);
    uint64_t own = 0;
    together(job, [&] {
      if (job.rank() < shares)
        own = hashStored(folder, isAdapter ? "adapter_model" : "model", job.rank(), shares);
    });
    if (sumOver(job, own) != recorded.weights)
      throw changedTensors(folder);
  });
}

void verifyIfCheckpoint(const fs::path &folder, Job &job, std::optional<uint64_t> loaded) try {
  if (!holdsOnFirstRank(job, [&] {
        return Checkpoint::isAt(folder) ||
               (isFile(folder / recipeFile) && hasSafetensors(folder / optimizerFolder, "state"));
      }))
    return;
  // A model that names its tensors otherwise has loaded them to another fingerprint.
  if (Checkpoint checkpoint(folder, job); loaded != checkpoint.fingerprints().weights)
    checkpoint.verifyWeights();
} catch (const DamagedCheckpoint &error) {
  throw Shared<InputError>("{}. Restore it, or name an earlier checkpoint. If it was changed on "
                           "purpose, remove its {} and {}, which makes it a plain model",
                           error.what(), stateFile, recipeFile);
}

uint64_t checkpointBytes(const schema::Artifact &artifact, const SpareTensors &spare) {
  TensorTable weights = masterWeights(artifact);
  weights.add(spare);
  return (weights.elementCount() + optimizerState(artifact).elementCount()) * sizeof(float);
}

void completeCheckpoint(const fs::path &folder, const schema::Artifact &artifact,
                        const RunState &runState, Fingerprints fingerprints,
                        const std::string &recipe, const CompanionFiles &companions) {
  writeCompanionFiles(folder, companions);
  if (!artifact.adapter())
    writeFile(folder / "config.json", checkpointConfig(*artifact.model()));
  writeFile(folder / recipeFile, recipe);
  if (const flatbuffers::String *graph = artifact.model()->graph())
    writeFile(folder / graphFile, graph->string_view());
  writeFile(folder / stateFile, stateText(runState, fingerprints.weights, fingerprints.optimizer));
  syncFolder(folder / optimizerFolder);
  syncFolder(folder);
}

Fingerprints auditCheckpoint(const fs::path &folder, const schema::Artifact &artifact, int share,
                             int shares) {
  Fingerprints recorded =
      share == 0 ? Checkpoint(folder, soleJob()).fingerprints() : Fingerprints();
  return {hashStored(folder, masterWeights(artifact).stem, share, shares) - recorded.weights,
          hashStored(folder / optimizerFolder, optimizerState(artifact).stem, share, shares) -
              recorded.optimizer};
}

} // namespace lfc::runtime
