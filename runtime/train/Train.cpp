#include "runtime/train/Train.h"

#include "runtime/ranks/Agreement.h"
#include "runtime/train/Checkpointer.h"
#include "runtime/train/Progress.h"
#include "runtime/train/ReferenceModel.h"
#include "runtime/train/Settings.h"
#include "runtime/train/StopRequest.h"

#include <algorithm>
#include <cmath>

namespace lfc::runtime {
namespace {

constexpr uint64_t maxConsecutiveSkips = 5;
constexpr std::chrono::minutes longestDataPause(1);

/// The devices of all ranks.
struct Fleet {
  uint64_t fullestBytes = 0;
  double peakFlops = 0; ///< of all together; 0 if one's is unknown
};

Fleet surveyDevices(Job &job, const Device &device) {
  Fleet fleet;
  bool known = true;
  for (Fleet one : gatherValues(job, Fleet{device.allocatedBytes(), device.peakFlops()})) {
    fleet = {std::max(fleet.fullestBytes, one.fullestBytes), fleet.peakFlops + one.peakFlops};
    known &= one.peakFlops > 0;
  }
  return {fleet.fullestBytes, known ? fleet.peakFlops : 0};
}

/// What a rank asks of all after a step, going by its own clock, signals and files.
struct Vote {
  StopReason stop = StopReason::None;
  bool save = false;
  bool failed = false;
  bool isWriting = false;
};

/// The steps from a start to the end or a stop, which all ranks take alike. Only saving allocates.
class Loop : RunContext {
public:
  Loop(const RunContext &context, Start &start, RunFolder &folder)
      : RunContext(context), start(start), position(start.state.position), stepper(*start.stepper),
        folder(folder), firstStep(position.step), fleet(surveyDevices(job, stepper.device())),
        progress(log, start.plan.steps, fleet.peakFlops),
        stop(environment.start, options.timeLimitSeconds, checkpointBytes(artifact, start.spare),
             log.file()),
        checkpointer(context, start, folder), votes(job.size()) {
    onFirstRank(job, [&] {
      metrics.emplace(folder.metricsPath(), position.step);
      if (artifact.rollouts())
        completions.emplace(continueLog(folder.rolloutsPath(), position.step));
    });
  }

  Outcome run() try { return takeSteps(); } catch (const Shared<RewardFailure> &error) {
    if (options.checkpoint.never() || position.step == 0)
      throw;
    checkpointer.save();
    throw Shared<RunError>(
        "{}\nStep {} is saved; mend the reward, and the same command resumes the run", error.what(),
        position.step);
  } catch (...) {
    // A rank that is alone needs nobody to end a save from before the failure.
    if (job.size() == 1)
      HeldFailure().attempt([&] { checkpointer.finish(); });
    throw;
  }

private:
  Outcome takeSteps() {
    announce();
    if (expectsSave(0))
      checkpointer.prepare();
    Clock::time_point stepStart = lastSave = Clock::now();
    while (true) {
      StepRecord record = takeStep();
      record.seconds = secondsSince(stepStart);
      bool last = position.step == start.plan.steps;
      std::exception_ptr rewardFailure; // which must not cost the step its lines
      try {
        if (validatesAfter(position.step))
          validate(record);
      } catch (const RewardFailure &) {
        rewardFailure = std::current_exception();
      }
      // From here on is the next step's time, so that the steps' times add up to the run's.
      stepStart = Clock::now();
      failure.attempt([&] { watchData(last); });
      if (metrics)
        failure.attempt([&] { metrics->append(record); });
      if (completions && start.rollouts->samplesIn(position.step))
        failure.attempt([&] { completions->write(start.rollouts->lines()); });
      progress.show(record);
      Vote verdict = poll(record.seconds);
      if (rewardFailure)
        std::rethrow_exception(rewardFailure);
      checkSkips(last);

      if (last)
        return finish();
      if (checkpointer.isUnderWay() && !verdict.isWriting)
        checkpointer.advance();
      if (position.step == firstStep + 2 && expectsSave(record.seconds))
        checkpointer.prepare();
      if (verdict.save && verdict.stop == StopReason::None) {
        checkpointer.beginSave();
        stepStart = lastSave = Clock::now();
        verdict = poll(record.seconds); // the save has taken time
      }
      if (verdict.stop != StopReason::None)
        return interrupt(verdict.stop);
    }
  }

  void announce() {
    std::string devices = stepper.device().name();
    if (job.size() > 1)
      devices =
          fmt::format("{} ranks ({}), each with {}", job.size(), describeLayout(artifact), devices);
    log.note("training {} parameters in {} on {}, to step {}, at {} x {}{} tokens a step",
             trainedWeights(artifact).elementCount(), artifact.precision()->string_view(), devices,
             start.plan.steps, artifact.global_batch_size(),
             artifact.objective() == schema::Objective::Pretrain ? "" : "up to ",
             artifact.seq_length());
    if (std::optional<uint64_t> free = stepper.device().freeBytes())
      log.note("{} MiB of GPU memory are free beside the arena, the libraries and the graphs",
               *free >> 20);
  }

  /// A blend may have thousands of files, so looking at them gets a hundredth of the time at most.
  /// Each save looks too.
  void watchData(bool last) {
    Clock::time_point now = Clock::now();
    if (now < nextDataCheck && !last)
      return;
    data.checkUnchanged();
    nextDataCheck = now + std::min<Clock::duration>(100 * (Clock::now() - now), longestDataPause);
  }

  /// What one rank asks for, all do.
  Vote poll(double stepSeconds) {
    Vote own{stop.reason(stepSeconds), isSaveDue(), failure.hasFailed(), checkpointer.isBusy()};
    job.allGather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(votes)));
    Vote verdict;
    for (const Vote &vote : votes) {
      if (verdict.stop == StopReason::None)
        verdict.stop = vote.stop;
      verdict.save |= vote.save;
      verdict.failed |= vote.failed;
      verdict.isWriting |= vote.isWriting;
    }
    if (verdict.failed) {
      checkpointer.finish();
      failure.share(job);
    }
    return verdict;
  }

  Batch batchAt(uint64_t sequence) const {
    return {&data.training, sequence,
            std::min(data.training.batchSequences(sequence, batchSize()),
                     start.plan.endSequence - sequence)};
  }

  bool validatesAfter(uint64_t step) const {
    return data.validation && (step == start.plan.steps || step % options.eval.every == 0);
  }

  StepRecord takeStep() {
    const Batch batch = batchAt(position.sequence);
    uint64_t step = position.step + 1;
    bool goesOn = step < start.plan.steps && !validatesAfter(step) && !savesAfter(step);
    StepRecord record = advance(start, batch,
                                goesOn ? std::optional(batchAt(position.sequence + batch.sequences))
                                       : std::nullopt);
    record.deviceBytes = fleet.fullestBytes;
    if (!record.hasNoTarget())
      consecutiveSkips = record.skipped ? consecutiveSkips + 1 : 0;
    return record;
  }

  void validate(StepRecord &record) {
    Batch all = validationBatch();
    if (start.rollouts) {
      (artifact.teacher() ? record.validationLoss : record.validationReward) =
          start.rollouts->validate(all, position.step);
      return;
    }
    double losses = 0, right = 0;
    for (uint64_t sequence = 0; sequence < all.sequences; sequence += batchSize()) {
      auto [loss, accuracy] =
          stepper.evaluate({all.data, sequence, std::min(batchSize(), all.sequences - sequence)});
      losses += loss;
      right += accuracy.value_or(0);
    }
    SequenceSize size = all.data->sizeOf(all.position, all.sequences);
    bool hasPairs = takesPairs(artifact.objective());
    // A loss is a mean over pairs, or else over the tokens that count.
    auto divisor = static_cast<double>(std::max<uint64_t>(1, hasPairs ? size.items : size.targets));
    record.validationLoss = size.targets > 0 ? losses / divisor : NAN;
    if (hasPairs)
      record.validationAccuracy = right / divisor;
  }

  void checkSkips(bool last) {
    if (last && position.tokens == 0) {
      checkpointer.finish();
      throw Shared<RunError>("none of the run's {} steps had a target, so no weight changed; raise "
                             "seq_length if the replies were cut off, or take more steps",
                             position.step);
    }
    if (consecutiveSkips < maxConsecutiveSkips && !(last && consecutiveSkips == position.step))
      return;
    checkpointer.finish();
    stepper.dropHeadStart();
    std::string cause = findFirstBadTensor(artifact, stepper.device(), job, [&] {
      stepper.train(start.trained, position.step, position.updates + 1, 0);
    });
    std::string advice = cause + (cause.empty() ? "" : ". ") + "To go on, lower optimizer.lr";
    if (artifact.precision()->string_view() != "f32")
      advice += ", or set precision=f32";
    if (!folder.steps().empty())
      advice += fmt::format(". The run then resumes from {}; if that has diverged too, start from "
                            "an earlier checkpoint, with from=CHECKPOINT and another output",
                            folder.checkpointPath(folder.steps().front()).string());
    throw Shared<RunError>(
        "the loss or the gradient was not finite in steps {} to {}, none of which "
        "changed the weights. {}",
        position.step - consecutiveSkips + 1, position.step, advice);
  }

  bool savesAfter(uint64_t step) const {
    auto divides = [&](std::optional<int64_t> steps) { return steps && step % *steps == 0; };
    return divides(options.checkpoint.everySteps) || divides(options.checkpoint.keepEvery);
  }

  /// A run that is diverging must not prune the checkpoints from before.
  bool isSaveDue() const {
    std::optional<double> period = options.checkpoint.everySeconds;
    bool isTime = period && secondsSince(lastSave) >= *period && stop.leavesTimeToSave();
    return consecutiveSkips == 0 && (savesAfter(position.step) || isTime);
  }

  /// Whether a periodic save will come, if steps go on taking this long.
  bool expectsSave(double stepSeconds) const {
    const CheckpointOptions &checkpoint = options.checkpoint;
    auto comes = [&](std::optional<int64_t> steps) {
      return steps && (start.plan.steps - 1) / *steps > firstStep / *steps;
    };
    double rest = stepSeconds * static_cast<double>(start.plan.steps - position.step);
    return comes(checkpoint.everySteps) || comes(checkpoint.keepEvery) ||
           (checkpoint.everySeconds && rest > *checkpoint.everySeconds);
  }

  Outcome finish() {
    if (options.checkpoint.never()) {
      log.note("finished; checkpoint.every is `never`, so no weights were saved");
    } else {
      checkpointer.save();
      folder.markFinal(position.step);
      log.note("finished; the model is in {}", (folder.path() / "final").string());
    }
    return Outcome::Done;
  }

  Outcome interrupt(StopReason reason) {
    log.note("stopping after step {} of {} because of {}", position.step, start.plan.steps,
             describe(reason));
    if (options.checkpoint.never()) {
      log.note("checkpoint.every is `never`, so no weights were saved");
    } else {
      checkpointer.save();
      log.note("the same command resumes the run");
    }
    return Outcome::Unfinished;
  }

  Start &start;
  Position &position;
  Stepper &stepper;
  RunFolder &folder;
  uint64_t firstStep;
  Fleet fleet;
  std::optional<MetricsFile> metrics;    ///< on rank 0
  std::optional<OutputFile> completions; ///< likewise
  Progress progress;
  StopRequest stop;
  Checkpointer checkpointer;
  HeldFailure failure;
  std::vector<Vote> votes;
  Clock::time_point lastSave, nextDataCheck;
  uint64_t consecutiveSkips = 0;
};

/// Everything that changes the output folder.
Outcome proceed(const RunContext &context, Start &start, RunFolder &folder) {
  uint64_t step = start.state.position.step;
  folder.tidy(start.damaged, context.options.checkpoint.keepEvery);
  if (!start.stepper) {
    // The run was killed just before it made the link, or `steps` was lowered to a saved step.
    onFirstRank(context.job, [&] {
      MetricsFile(folder.metricsPath(), step).sync();
      if (context.artifact.rollouts())
        continueLog(folder.rolloutsPath(), step).sync();
    });
    folder.markFinal(step);
    context.log.note("the run in {} is now finished, at step {}", folder.path().string(), step);
    return Outcome::Done;
  }
  if (step == 0 && isFile(folder.metricsPath()))
    context.log.note("{} has no checkpoint, so the run starts over", folder.path().string());
  folder.clearFinal();
  keepBase(context);
  return Loop(context, start, folder).run();
}

} // namespace

void checkRun(const ArtifactFile &artifact, const RunOptions &options, std::FILE *stream) {
  checkOptions(options);
  Log log(stream);
  Data data = openInputs(*artifact, options, soleJob(), log);
  checkStart({*artifact, options, {.log = stream}, soleJob(), data, log});
}

Outcome train(const ArtifactFile &artifact, const RunOptions &given,
              const Environment &environment) try {
  Job &job = *environment.job;
  checkJob(*artifact, given, job);
  Log log(job.rank() == 0 ? environment.log : nullptr);
  RunFolder folder(given.output, job, log);
  if (artifact->rollouts())
    folder.checkRolloutsAreOwn();
  const RunOptions options = withOwnParent(given, folder, job, log);
  Data data = openInputs(*artifact, options, job, log);
  RunContext context{*artifact, options, environment, job, data, log};
  Start start = startRun(context, folder);
  if (!start.stepper && start.damaged.empty() && folder.isFinal(start.plan.steps)) {
    log.note("the run in {} is already finished, at step {}; raise steps or epochs to go on",
             folder.path().string(), start.plan.steps);
    return Outcome::Done;
  }

  if (start.stepper)
    checkDiskSpace(context, start, folder);
  folder.claim(RunLock::WhenLost::EndProcess);
  try {
    return proceed(context, start, folder);
  } catch (const Shared<InputError> &error) {
    throw Shared<RunError>("{}", error.what());
  } catch (const SharedError &) {
    throw;
  } catch (const InputError &error) {
    abandon(start.stepper, job);
    throw RunError("{}", error.what());
  } catch (...) {
    abandon(start.stepper, job);
    throw;
  }
} catch (const ScoringStopped &) {
  return Outcome::Unfinished;
}

} // namespace lfc::runtime
