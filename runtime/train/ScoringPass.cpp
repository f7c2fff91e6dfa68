#include "runtime/train/ScoringPass.h"

#include "runtime/ranks/Agreement.h"
#include "runtime/support/Units.h"
#include "runtime/train/Parentage.h"
#include "runtime/train/Settings.h"
#include "runtime/train/StopRequest.h"

namespace lfc::runtime {
namespace {

/// A shorter pass is not worth saving before the first checkpoint does.
constexpr double briefPassSeconds = 10;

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
  using Clock = std::chrono::steady_clock;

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
    folder.saveScores(identity, [&](const std::filesystem::path &draft) {
      stepper.reference.save(draft, artifact);
    });
    batchStart = lastSave = Clock::now();
  }

  Stepper &stepper;
  RunFolder &folder;
  uint64_t identity, batches = 0;
  StopRequest stop;
  Clock::time_point began = Clock::now(), batchStart = began, lastSave = began;
};

} // namespace

void runScoringPass(const RunContext &context, const RunState &state,
                    std::span<const Batch> batches, Stepper &stepper, RunFolder *folder) {
  std::optional<ScoringPass> pass;
  if (folder)
    pass.emplace(context, state, stepper, *folder);
  context.log.note("scoring the pairs under the reference model, once");
  for (const Batch &each : batches)
    stepper.reference.compute(each, context.artifact, stepper, context.log, [&] {
      if (pass)
        pass->afterBatch();
    });
  if (pass)
    pass->finish();
}

} // namespace lfc::runtime
