#pragma once

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/train/Plan.h"
#include "runtime/train/StartingModel.h"

namespace lfc::runtime {

/// DPO's reference. It takes the trained model's place on the devices for as long as it takes to
/// score the run's pairs. All ranks call these together. With no `target`, they only check.
class ReferenceModel : RunContext {
public:
  /// With an `output`, scoring can be stopped and resumed, and may throw ScoringStopped.
  ReferenceModel(const RunContext &context, RunFolder *output)
      : RunContext(context), starting(context), output(output) {}

  bool isUsed() const;
  /// Loads the folder that `dpo.reference` names, so it comes before the starting model is loaded.
  void scoreWithFolder(RunState &state, const Plan &plan, Stepper *target) const;
  /// Comes after the starting model is loaded.
  void scoreWithStart(RunState &state, const Plan &plan, Stepper *target) const;
  /// Takes the checkpoint's scores. A run that was made longer, or has other validation data, meets
  /// pairs that have none, and then this overwrites the weights.
  void resume(const RunState &state, const Plan &plan, const Checkpoint &checkpoint,
              Stepper &target) const;
  /// The fixed setting that says which model it is, unless its folder is gone.
  Settings origin() const;

private:
  /// Returns the settings that say which it is.
  Settings loadFolder(Stepper *target) const;
  /// The sequences that are still to be trained on, and those of validation.
  std::array<Batch, 2> batchesAhead(const RunState &state, const Plan &plan) const;
  void score(const RunState &state, const Plan &plan, Stepper *target) const;

  StartingModel starting;
  RunFolder *output;
};

/// The scoring was asked to stop, and has saved what it had. All ranks throw it together.
struct ScoringStopped : std::exception, SharedError {};

} // namespace lfc::runtime
