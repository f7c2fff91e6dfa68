// What a checkpoint records of a run's settings. Resuming compares them as text, so the keys and
// the spelling of the fixed ones are part of the checkpoint format.

#pragma once

#include "runtime/train/Plan.h"
#include "runtime/weights/ModelFolder.h"

namespace lfc::runtime {

/// The fixed setting that holds `random` or the fingerprint of the weights before step 1.
constexpr const char *startingWeightsKey = "model (starting weights)";
/// The same for the model under an adapter.
constexpr const char *baseKey = "model (the adapter's base)";
/// The fixed setting that identifies the run whose checkpoint `from` named.
constexpr const char *sourceRunKey = "from (source run)";

/// The one that keeps a run's `runIdentity` once a resume has spelt its config another way.
constexpr const char *identityKey = "(the run's identity)";

/// Whether the run has a vision tower, and so its optimizer state or its adapters.
constexpr const char *codeKey = "model (its own Python)";
constexpr const char *towerKey = "data.patch_budget (the vision tower)";

/// Those that hold `none` or `start`, or else the fingerprint of the folder that they name.
constexpr const char *loraInitKey = "lora.init", *referenceKey = "dpo.reference";

/// `one rank`, or the degrees that are not 1: `pp=2 x dp=4`.
std::string describeLayout(const schema::Artifact &artifact);

/// Those that give a position in the data its meaning.
Settings dataSettings(const schema::Artifact &artifact, const RunOptions &options,
                      const Data &data);
/// Whether the layer for multi-token prediction is trained, and so has optimizer state.
Settings predictionSetting(const schema::Artifact &artifact);
/// All but those above that say where a run began.
Settings fixedSettings(const schema::Artifact &artifact, const RunOptions &options,
                       const Data &data);
Settings adjustableSettings(const schema::Artifact &artifact, const RunOptions &options,
                            const Data &data, const Plan &plan);

/// The same for all checkpoints of a run: a hash of its config and its fixed settings.
uint64_t runIdentity(const RunState &state);

/// Compares the keys that both have, so that a later release may add some.
std::vector<Difference> compareSettings(const Settings &before, const Settings &after);

std::string describe(const Difference &difference);
/// Each on a new, indented line.
std::string describe(const std::vector<Difference> &differences);

} // namespace lfc::runtime
