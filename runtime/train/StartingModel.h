#pragma once

#include "runtime/checkpoint/Checkpoint.h"
#include "runtime/step/Stepper.h"
#include "runtime/train/RunContext.h"

namespace lfc::runtime {

/// The weights before step 1, as `model`, `init`, `lora.init` and `from` name them. Rank 0 answers
/// each question about files for all, so all take the same path and throw alike. With no `target`,
/// loading only checks.
class StartingModel : RunContext {
public:
  explicit StartingModel(const RunContext &context) : RunContext(context) {}

  /// Loads all of it, and returns the settings that say which model that is.
  Settings load(Stepper *target, SpareTensors *kept = nullptr) const;
  /// Loads what `model` and `init` give, and returns the setting that says which that is.
  std::string loadOwnModel(Stepper *target, SpareTensors *kept = nullptr) const;
  /// The one that `from` names, checked to have the tensors that this run trains.
  Checkpoint phaseCheckpoint() const;
  /// The fixed settings that say where the run began. One that cannot be found is left out, which
  /// does not hinder a resume. An adapter's base is always needed, and is compared as it loads.
  Settings origin() const;

  /// Checks the base of the adapter that the run starts from, and logs the tensors that are new.
  void checkAdapterAndHead() const;
  /// Refuses an adapter that was trained on other weights than the model's.
  void checkBase(const char *key, const fs::path &folder) const;

  /// A folder, or a run's newest checkpoint.
  fs::path locateModel(const fs::path &path) const;
  bool isThere(const fs::path &folder) const;

private:
  std::optional<fs::path> locateCheckpoint(const fs::path &path) const;
  Settings phaseOrigin(const fs::path &source) const;
};

} // namespace lfc::runtime
