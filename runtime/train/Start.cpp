#include "runtime/train/Start.h"

#include "runtime/ranks/Agreement.h"
#include "runtime/support/Pulse.h"
#include "runtime/train/FrozenModels.h"
#include "runtime/train/LoadModel.h"
#include "runtime/train/ReferenceModel.h"
#include "runtime/train/Settings.h"
#include "runtime/weights/AdapterFolder.h"
#include "runtime/weights/Companions.h"

#include <cmath>

namespace lfc::runtime {
namespace {

/// Rank 0 answers each question about files for all, so all take the same path and throw alike.
class Starter : RunContext {
public:
  enum class Purpose { Train, Check };

  Starter(const RunContext &context, Purpose purpose, RunFolder *output = nullptr)
      : RunContext(context), model(*artifact.model()), starting(context),
        reference(context, output), purpose(purpose) {}

  Start startAfresh() {
    if (options.from)
      return startPhase();
    Start start = plan({});
    loadFirstWeights(start);
    return ready(std::move(start), {});
  }

  Start startPhase() {
    const PhaseOptions &from = *options.from;
    Checkpoint checkpoint = starting.phaseCheckpoint();
    const fs::path &path = checkpoint.path();
    const RunState &earlier = checkpoint.state();
    if (from.keepOptimizer && !checkpoint.hasOptimizer())
      throw Shared<InputError>("from.optimizer is `keep`, but {} has no optimizer state; set "
                               "from.optimizer=reset",
                               path.string());
    Position position;
    if (from.keepOptimizer)
      position.updates = earlier.position.updates;
    if (from.continueData) {
      auto differences = compareSettings(earlier.fixed, dataSettings(artifact, options, data));
      if (!differences.empty())
        throw Shared<InputError>(
            "from.data is `continue`, but {} has its place in other data:{}\nSet "
            "from.data=restart.",
            path.string(), describe(differences));
      position.sequence = position.firstSequence = earlier.position.sequence;
    }

    Start start = plan(position);
    if (purpose == Purpose::Train)
      log.note("starting a new phase from {}", path.string());
    loadFirstWeights(start);
    if (from.keepOptimizer)
      keepOptimizer(checkpoint);
    start.state.fixed[sourceRunKey] = hexadecimal(runIdentity(earlier));
    return ready(std::move(start), path);
  }

  Start resume(const RunFolder &folder) {
    fixed = fixedSettings(artifact, options, data);
    fixed.merge(starting.origin());
    fixed.merge(reference.origin());

    std::vector<uint64_t> damaged;
    for (uint64_t step : folder.steps()) {
      try {
        Start start = resumeFrom(Checkpoint(folder.checkpointPath(step), job), step);
        start.damaged = std::move(damaged);
        return start;
      } catch (const DamagedCheckpoint &error) {
        log.note("warning: {}", error.what());
        damaged.push_back(step);
      }
    }
    throw Shared<InputError>(
        "output: {} has checkpoints, but none of them loads; restore one, or name "
        "another output to start over",
        folder.path().string());
  }

private:
  /// Opens the device when it is first needed, so that cheaper checks come before. Null in a
  /// check.
  Stepper *openStepper() {
    if (purpose == Purpose::Train && !stepper)
      stepper = makeStepper(artifact, options, environment, job);
    return stepper.get();
  }

  Device *device() { return openStepper() ? &stepper->device() : nullptr; }

  /// Null where no checkpoint will need them.
  SpareTensors *spareOf(Start &start) const {
    return purpose == Purpose::Train && !options.checkpoint.never() ? &start.spare : nullptr;
  }

  /// Other rules do no harm as long as they ask for the same state.
  void keepOptimizer(const Checkpoint &checkpoint) try {
    if (trainsPrediction(artifact) &&
        !compareSettings(checkpoint.state().fixed, predictionSetting(artifact)).empty())
      throw Shared<InputError>(
          "from.optimizer is `keep`, but {} has no optimizer state for the layer that "
          "moe.mtp_loss trains; set from.optimizer=reset",
          checkpoint.path().string());
    checkpoint.loadOptimizer(artifact, device());
  } catch (const DamagedCheckpoint &) {
    auto differences =
        compareSettings(checkpoint.state().fixed, fixedSettings(artifact, options, data));
    std::erase_if(differences, [](const Difference &each) {
      return !each.key.starts_with("optimizer.") && each.key != "lora" && each.key != towerKey;
    });
    if (differences.empty())
      throw;
    throw Shared<InputError>(
        "from.optimizer is `keep`, but {} has the state of other optimizers:{}\n"
        "Set from.optimizer=reset.",
        checkpoint.path().string(), describe(differences));
  }

  void loadFirstWeights(Start &start) {
    if (options.reference)
      reference.scoreWithFolder(start.state, start.plan, openStepper());
    if (!options.from && options.init == Init::Pretrained)
      checkModelFolder(artifact, options.model, job); // before a device is opened
    start.state.fixed.merge(starting.load(openStepper(), spareOf(start)));
    starting.checkAdapterAndHead();
    start.state.fixed.merge(loadFrozenModels(*this, stepper.get()));
    if (!options.reference && reference.isUsed())
      reference.scoreWithStart(start.state, start.plan, stepper.get());
  }

  Start plan(const Position &position) const {
    std::optional<Plan> plan;
    together(job, [&] {
      plan = planRun(options, data.training, batchSize(), position,
                     artifact.rollouts() ? artifact.rollouts()->iterations() : 1);
    });
    return {{position, model.config()->str(), fixedSettings(artifact, options, data),
             adjustableSettings(artifact, options, data, *plan)},
            *plan};
  }

  /// `checkpoint` is where the weights came from, if from one.
  Start ready(Start start, const fs::path &checkpoint) {
    if (!options.checkpoint.never())
      onFirstRank(job, [&] {
        if (artifact.adapter() && (options.from || options.loraInit)) // as it was tokenized
          start.companions = readCompanionFiles(
              options.model, checkpoint.empty() ? findModelFolder(*options.loraInit) : checkpoint);
        else
          for (const fs::path &folder : {options.model, checkpoint})
            if (!folder.empty())
              start.companions.merge(readCompanionFiles(folder));
        if (options.data.chatTemplate)
          replaceTemplates(start.companions, readFile(*options.data.chatTemplate));
        if (artifact.adapter())
          start.companions.merge(adapterFilesFor(
              artifact, {options.model, options.modelOverrides, options.init == Init::Random}));
      });
    if (stepper)
      stepper->refresh();
    if (stepper && artifact.rollouts()) {
      start.rollouts = std::make_unique<Rollouts>(artifact, options, *stepper, job,
                                                  environment.python, start.plan.steps);
      if (!start.rollouts->samplesIn(start.state.position.step + 1))
        start.rollouts->resume(start.state.rollouts);
    }
    start.stepper = std::move(stepper);
    return start;
  }

  void checkSameRun(const Checkpoint &checkpoint) const {
    const RunState &saved = checkpoint.state();
    std::vector<Difference> differences = compareConfigs(saved.config, model);
    for (Difference &difference : differences)
      difference.key = fmt::format("model ({} in its config)", difference.key);
    Settings before = saved.fixed, after = fixed;
    for (Settings *settings : {&before, &after})
      for (const char *key : {"graph", codeKey, "loss"})
        settings->emplace(key, "none");
    for (Difference &difference : compareSettings(before, after))
      differences.push_back(std::move(difference));
    if (!differences.empty())
      throw Shared<InputError>(
          "cannot resume from {0}, as this is another run:{1}\nName another output. "
          "To go on from those weights there, add from.checkpoint={0}",
          checkpoint.path().string(), describe(differences));
  }

  Start resumeFrom(const Checkpoint &checkpoint, uint64_t step) {
    const RunState &saved = checkpoint.state();
    if (saved.position.step != step)
      throw DamagedCheckpoint("{} does not load: it holds step {}", checkpoint.path().string(),
                              saved.position.step);
    checkSameRun(checkpoint);
    Start start = plan(saved.position);
    start.state.fixed.insert(saved.fixed.begin(), saved.fixed.end()); // adds the origin
    if (uint64_t identity = runIdentity(saved); identity != runIdentity(start.state))
      start.state.fixed[identityKey] = hexadecimal(identity);

    Device *target = start.plan.steps > step ? device() : nullptr;
    if (target && reference.isUsed())
      reference.resume(start.state, start.plan, checkpoint, *stepper);
    if (artifact.adapter()) {
      fixed[baseKey] = starting.loadOwnModel(target ? stepper.get() : nullptr);
      checkSameRun(checkpoint);
    }
    if (target && (artifact.teacher() || artifact.reference())) {
      const Settings frozen = loadFrozenModels(*this, stepper.get(), saved.fixed);
      fixed.insert(frozen.begin(), frozen.end());
      checkSameRun(checkpoint);
      start.state.fixed.insert(frozen.begin(), frozen.end());
    }
    start.state.rollouts = saved.rollouts;
    checkpoint.loadWeights(artifact, target, target ? spareOf(start) : nullptr);
    checkpoint.loadOptimizer(artifact, target);
    std::vector<Difference> changes = compareSettings(saved.adjustable, start.state.adjustable);
    if (!target) {
      if (!changes.empty())
        log.note("no step is left, so these changes have no effect:{}", describe(changes));
      return start;
    }
    log.note("resuming from {}", checkpoint.path().string());
    for (const Difference &difference : changes)
      log.note("  {}", describe(difference));
    return ready(std::move(start), checkpoint.path());
  }

  const schema::Model &model;
  StartingModel starting;
  ReferenceModel reference;
  Purpose purpose;
  std::unique_ptr<Stepper> stepper;
  /// What a checkpoint must agree with to be resumed.
  Settings fixed;
};

} // namespace

void checkJob(const schema::Artifact &artifact, const RunOptions &options, Job &job) {
  if (artifact.objective() == schema::Objective::Generate)
    throw Shared<InputError>("the artifact generates text, and cannot train; compile a recipe");
  if (job.size() != rankCount(artifact))
    throw Shared<InputError>("the artifact is for {} ranks ({}), but this job has {}; start that "
                             "many, or change `parallel`",
                             rankCount(artifact), describeLayout(artifact), job.size());
  together(job, [&] { checkOptions(options); });
  if (artifact.objective() == schema::Objective::Grpo)
    onFirstRank(job, [&] { checkRewards(options); });
}

Data openInputs(const schema::Artifact &artifact, const RunOptions &options, Job &job, Log &log) {
  noteIdleOptions(options, log);
  onFirstRank(job, [&] {
    checkSameModel(*artifact.model(), options);
    if (artifact.teacher())
      checkTeacher(*artifact.teacher(), options);
  });
  return openData(options.data, sequenceFormatOf(artifact), streamSeed(options, "data"), job, log);
}

std::unique_ptr<Stepper> makeStepper(const schema::Artifact &artifact, const RunOptions &options,
                                     const Environment &environment, Job &job) {
  std::unique_ptr<Device> device = environment.openDevice(artifact, job);
  std::unique_ptr<Stepper> stepper;
  together(job, [&] {
    stepper = std::make_unique<Stepper>(artifact, job.rank(), std::move(device), options);
  });
  return stepper;
}

Start startAfresh(const RunContext &context) {
  return Starter(context, Starter::Purpose::Train).startAfresh();
}

Start startRun(const RunContext &context, RunFolder &folder) {
  Starter starter(context, Starter::Purpose::Train, &folder);
  return folder.steps().empty() ? starter.startAfresh() : starter.resume(folder);
}

void abandon(std::unique_ptr<Stepper> &stepper, const Job &job) {
  if (job.size() > 1)
    std::ignore = stepper.release();
}

void checkStart(const RunContext &context) {
  Starter(context, Starter::Purpose::Check).startAfresh();
}

StepRecord advance(Start &start, const Batch &given, std::optional<Batch> next) {
  Position &position = start.state.position;
  Rollouts *rollouts = start.rollouts.get();
  pulse::step = position.step + 1;
  const Batch &batch = start.trained = rollouts ? rollouts->take(given, position.step + 1) : given;
  ++position.step;
  double learningRate = start.plan.learningRate.at(position.step);
  // Without a target there is no loss, yet momentum and weight decay would move the weights.
  StepResult result{.loss = NAN, .gradNorm = NAN};
  if (batch.data->sizeOf(batch.position, batch.sequences).targets > 0)
    result = start.stepper->train(batch, position.step, position.updates + 1, learningRate,
                                  rollouts ? std::nullopt : next);
  if (!rollouts || rollouts->samplesIn(position.step))
    position.sequence += given.sequences;
  if (rollouts) {
    result.metrics = rollouts->metricsWith(result.metrics);
    start.state.rollouts = rollouts->samplesIn(position.step + 1) ? "" : rollouts->lines();
  }
  position.tokens += result.workload.size.targets;
  position.updates += result.isFinite() ? 1 : 0;
  return {.step = position.step,
          .loss = result.loss,
          .gradNorm = result.gradNorm,
          .learningRate = learningRate,
          .tokens = result.workload.size.targets,
          .totalTokens = position.tokens,
          .inputTokens = result.workload.size.tokens,
          .padding = result.workload.padding,
          .flops = result.workload.flops,
          .metrics = result.metrics,
          .skipped = !result.isFinite()};
}

} // namespace lfc::runtime
