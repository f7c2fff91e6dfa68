// One checkpoint: a Hugging Face folder with lfc's state beside it. See docs/checkpoints.md.
// All ranks make each call that has a job together, and share its errors.

#pragma once

#include "runtime/checkpoint/RunState.h"
#include "runtime/device/Device.h"
#include "runtime/support/Error.h"
#include "runtime/weights/ModelFolder.h"
#include "runtime/weights/TensorTable.h"

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace lfc::runtime {

constexpr uint64_t checkpointFormatVersion = 1;
/// Some servers load every .safetensors file that lies beside config.json.
constexpr const char *optimizerFolder = "optimizer";
constexpr const char *recipeFile = "recipe.yaml";
/// Only in a checkpoint that was trained through the recipe's `graph`.
constexpr const char *graphFile = "graph.mlir";
/// The ranks that read a checkpoint through to check it. More would only load the file system with
/// their listings.
constexpr int mostAuditors = 64;

struct Fingerprints {
  uint64_t weights = 0, optimizer = 0;

  friend Fingerprints operator+(Fingerprints a, Fingerprints b) {
    return {a.weights + b.weights, a.optimizer + b.optimizer};
  }
  bool operator==(const Fingerprints &) const = default;
};

/// The checkpoint's files are missing, or are not what was written. An earlier one may still serve.
class DamagedCheckpoint : public Shared<InputError> {
public:
  using Shared::Shared;
};

class Checkpoint {
public:
  /// Reads the state, but no tensor. Throws DamagedCheckpoint, or InputError if it is too new.
  Checkpoint(std::filesystem::path folder, Job &job);

  /// Whether the folder is meant as a checkpoint, whole or not.
  static bool isAt(const std::filesystem::path &folder);

  const std::filesystem::path &path() const { return folder; }
  const RunState &state() const { return runState; }
  Fingerprints fingerprints() const { return recorded; }
  /// People delete the optimizer's state to save space.
  bool hasOptimizer() const;

  /// These check the tensors against their fingerprint, and upload them if there is a device.
  /// They throw DamagedCheckpoint, also where the tensors are not the model's.
  void loadWeights(const schema::Artifact &artifact, Device *device,
                   SpareTensors *kept = nullptr) const;
  void loadOptimizer(const schema::Artifact &artifact, Device *device) const;
  /// Checks the weights as they are stored, whatever the model. Throws DamagedCheckpoint.
  void verifyWeights() const;

private:
  std::filesystem::path folder;
  Job &job;
  RunState runState;
  Fingerprints recorded;
};

/// For those who take a folder as a model or an adapter: throws InputError if it is a checkpoint
/// whose state or weights are not what was saved. The fingerprint of what was `loaded` from it may
/// save reading it again.
void verifyIfCheckpoint(const std::filesystem::path &folder, Job &job,
                        std::optional<uint64_t> loaded = std::nullopt);

/// Those of its tensors.
uint64_t checkpointBytes(const schema::Artifact &artifact, const SpareTensors &spare = {});

/// Makes a checkpoint of a folder that has its tensors, and syncs it. Among the companions is an
/// adapter's config. One rank calls it.
void completeCheckpoint(const std::filesystem::path &folder, const schema::Artifact &artifact,
                        const RunState &state, Fingerprints fingerprints, const std::string &recipe,
                        const CompanionFiles &companions);

/// The terms of every `shares`-th stored tensor from the `share`-th on, less the recorded
/// fingerprints for share 0. So all shares of a whole checkpoint add up to zero. It needs no other
/// rank. Throws InputError.
Fingerprints auditCheckpoint(const std::filesystem::path &folder, const schema::Artifact &artifact,
                             int share, int shares);

} // namespace lfc::runtime
