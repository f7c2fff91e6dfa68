#include "runtime/train/ReferenceModel.h"

#include "runtime/ranks/Agreement.h"
#include "runtime/train/LoadModel.h"
#include "runtime/train/Settings.h"
#include "runtime/train/Start.h"
#include "runtime/train/StopRequest.h"
#include "runtime/weights/AdapterFolder.h"

namespace lfc::runtime {
namespace {

/// A shorter pass is not worth saving before the first checkpoint does.
constexpr double briefPassSeconds = 10;

/// Begins with the scores that the folder has. Between two batches it saves there, and stops as a
/// run does between two steps.
class ScoringPass : RunContext {
public:
  ScoringPass(const RunContext &context, const RunState &state, Stepper &stepper, RunFolder &folder)
      : RunContext(context), stepper(stepper), folder(folder), identity(runIdentity(state)),
        stop(environment.start, options.timeLimitSeconds, 0, log.file()) {
    stepper.reference.load(folder.scoresPath(identity), artifact, job);
  }

  void afterBatch() {
    const CheckpointOptions &checkpoint = options.checkpoint;
    ++batches;
    poll(secondsSince(std::exchange(batchStart, Clock::now())),
         (checkpoint.everySteps && batches % *checkpoint.everySteps == 0) ||
             (checkpoint.everySeconds && secondsSince(lastSave) >= *checkpoint.everySeconds));
  }

  void finish() {
    if (batches > 0)
      poll(0, secondsSince(began) > briefPassSeconds);
  }

private:
  /// What one rank asks for, all do.
  void poll(double batchSeconds, bool isSaveDue) {
    StopReason reason = agreeOnStop(batchSeconds);
    if (std::ranges::count(gatherValues<char>(job, isSaveDue), 1) > 0 &&
        reason == StopReason::None) {
      save();
      reason = agreeOnStop(batchSeconds); // the save has taken time
    }
    if (reason == StopReason::None)
      return;
    log.note("stopping the reference's pass because of {}", describe(reason));
    save();
    log.line(options.checkpoint.never() ? "checkpoint.every is `never`, so no scores were saved"
                                        : "saved its scores; the same command resumes the run");
    throw ScoringStopped();
  }

  StopReason agreeOnStop(double batchSeconds) const {
    return std::ranges::max(gatherValues(job, stop.reason(batchSeconds)));
  }

  void save() {
    if (options.checkpoint.never())
      return;
    together(job, [&] { data.checkUnchanged(); });
    folder.claim(RunLock::WhenLost::EndProcess);
    keepBase(*this);
    folder.saveScores(identity,
                      [&](const fs::path &draft) { stepper.reference.save(draft, artifact); });
    batchStart = lastSave = Clock::now();
  }

  Stepper &stepper;
  RunFolder &folder;
  uint64_t identity, batches = 0;
  StopRequest stop;
  Clock::time_point began = Clock::now(), batchStart = began, lastSave = began;
};

} // namespace

bool ReferenceModel::isUsed() const { return findOutput(artifact, "margins") != nullptr; }

Settings ReferenceModel::loadFolder(Stepper *target) const {
  fs::path folder = starting.locateModel(*options.reference);
  if (artifact.adapter() && holdsOnFirstRank(job, [&] { return isAdapterFolder(folder); })) {
    Settings found;
    if (target)
      found[baseKey] = starting.loadOwnModel(target);
    found[referenceKey] = loadAdapter(artifact, referenceKey, folder, target, job);
    return found;
  }
  if (!hasModelWeights(folder, job))
    throw Shared<InputError>(
        "dpo.reference: {} has no model.safetensors, whole or in shards; name a "
        "model's folder, or `start`",
        folder.string());
  onFirstRank(job, [&] { checkModelConfig(folder, options.modelOverrides, *artifact.model()); });
  return {{referenceKey, loadModel(artifact, folder, target, job)}};
}

std::array<Batch, 2> ReferenceModel::batchesAhead(const RunState &state, const Plan &plan) const {
  const Position &now = state.position;
  uint64_t sequences = (plan.steps - now.step) * artifact.global_batch_size();
  return {Batch{&data.training, now.sequence, std::min(sequences, plan.endSequence - now.sequence)},
          validationBatch()};
}

void ReferenceModel::score(const RunState &state, const Plan &plan, Stepper *target) const {
  if (!target || !isUsed())
    return;
  target->refresh();
  std::optional<ScoringPass> pass;
  if (output)
    pass.emplace(static_cast<const RunContext &>(*this), state, *target, *output);
  log.note("scoring the pairs under the reference model, once");
  for (const Batch &each : batchesAhead(state, plan))
    target->reference.compute(each, artifact, *target, log, [&] {
      if (pass)
        pass->afterBatch();
    });
  if (pass)
    pass->finish();
}

void ReferenceModel::scoreWithFolder(RunState &state, const Plan &plan, Stepper *target) const {
  starting.checkBase(referenceKey, starting.locateModel(*options.reference));
  state.fixed.merge(loadFolder(target));
  score(state, plan, target);
}

void ReferenceModel::scoreWithStart(RunState &state, const Plan &plan, Stepper *target) const {
  state.fixed[referenceKey] = "start";
  score(state, plan, target);
}

void ReferenceModel::resume(const RunState &state, const Plan &plan, const Checkpoint &checkpoint,
                            Stepper &target) const {
  target.reference.load(checkpoint.path(), artifact, job);
  if (std::ranges::all_of(batchesAhead(state, plan),
                          [&](const Batch &batch) { return target.reference.covers(batch); }))
    return;
  Settings found = options.reference ? loadFolder(&target) : starting.load(&target);
  if (auto differences = compareSettings(checkpoint.state().fixed, found); !differences.empty())
    throw Shared<InputError>(
        "some pairs are yet to be scored, but the reference model has changed:{}\n"
        "Put the first one back.",
        describe(differences));
  score(state, plan, &target);
}

Settings ReferenceModel::origin() const {
  if (!isUsed() || (options.reference && !starting.isThere(*options.reference)))
    return {};
  return options.reference ? loadFolder(nullptr) : Settings{{referenceKey, "start"}};
}

} // namespace lfc::runtime
