#include "runtime/train/Start.h"

#include "runtime/checkpoint/Checkpoint.h"
#include "runtime/support/Error.h"
#include "runtime/train/Settings.h"
#include "runtime/weights/Weights.h"

namespace fs = std::filesystem;

namespace lfc::runtime {
namespace {

std::string hexadecimal(uint64_t fingerprint) { return fmt::format("{:016x}", fingerprint); }

std::string describe(const Difference &difference) {
  return fmt::format("{} was {}, and is now {}", difference.key, difference.before,
                     difference.after);
}

std::string describe(const std::vector<Difference> &differences) {
  std::string list;
  for (const Difference &difference : differences)
    list += "\n  " + describe(difference);
  return list;
}

class Starter : RunContext {
public:
  explicit Starter(const RunContext &context) : RunContext(context), model(*artifact.model()) {}

  Start startPhase() {
    const PhaseOptions &from = *options.from;
    std::optional<fs::path> path = findCheckpoint(from.checkpoint);
    if (!path)
      throw InputError("from.checkpoint: {} is neither a checkpoint nor a run's folder that has "
                       "one; to start from any other Hugging Face folder, name it as `model`",
                       from.checkpoint.string());
    Checkpoint checkpoint(*path);
    const RunState &earlier = checkpoint.state();
    Position position;
    if (from.keepOptimizer)
      position.updates = earlier.position.updates;
    if (from.continueData) {
      auto differences = compareSettings(earlier.fixed, dataSettings(artifact, options, data));
      if (!differences.empty())
        throw InputError("from.data is `continue`, but {} has its place in other data:{}\nSet "
                         "from.data=restart.",
                         path->string(), describe(differences));
      position.row = position.firstRow = earlier.position.row;
    }

    Start start = plan(position);
    checkpoint.loadWeights(artifact, &device());
    if (from.keepOptimizer)
      checkpoint.loadOptimizer(artifact, &device());
    start.state.fixed[startingWeightsKey] = hexadecimal(checkpoint.weightsFingerprint());
    log.note("starting a new phase from {}", path->string());
    return ready(std::move(start), *path);
  }

  Start startFromModel() {
    Start start = plan({});
    if (options.init == Init::Random) {
      device();
      stepper->initialize();
      start.state.fixed[startingWeightsKey] = "random";
    } else {
      TensorFiles weights = pretrainedWeights();
      start.state.fixed[startingWeightsKey] = hexadecimal(weights.read(&device()));
    }
    return ready(std::move(start), {});
  }

  Start resume(const RunFolder &folder) {
    fixed = fixedSettings(artifact, options, data);
    if (std::optional<std::string> weights = startingWeights())
      fixed[startingWeightsKey] = *weights;
    else
      log.note("the starting weights are gone, so they are not compared with the checkpoint's");

    std::vector<uint64_t> damaged;
    for (uint64_t step : folder.steps()) {
      try {
        Start start = resumeFrom(Checkpoint(folder.checkpointPath(step)), step);
        start.damaged = std::move(damaged);
        return start;
      } catch (const DamagedCheckpoint &error) {
        log.note("warning: {}", error.what());
        damaged.push_back(step);
      }
    }
    throw InputError("output: {} has checkpoints, but none of them loads; restore one, or name "
                     "another output to start over",
                     folder.path().string());
  }

private:
  /// Opens the device when it is first needed, so that cheaper checks come before.
  Device &device() {
    if (!stepper)
      stepper = std::make_unique<Stepper>(
          artifact, environment.openDevice(artifact, *environment.job), options);
    return stepper->device();
  }

  Start plan(const Position &position) const {
    Plan plan = planRun(options, data.training, artifact.global_batch_size(), position);
    return {{position, model.config()->str(), fixedSettings(artifact, options, data),
             adjustableSettings(artifact, options, data, plan)},
            plan};
  }

  /// `checkpoint` is where the weights came from, if from one.
  Start ready(Start start, const fs::path &checkpoint) {
    if (!options.checkpoint.never())
      for (const fs::path &folder : {options.model, checkpoint})
        if (!folder.empty())
          start.companions.merge(readCompanionFiles(folder));
    stepper->refresh();
    start.stepper = std::move(stepper);
    return start;
  }

  TensorFiles pretrainedWeights() const {
    TensorTable table = masterWeights(artifact);
    if (options.model.empty())
      throw InputError("init is `pretrained`, but no model folder is named; set model=FOLDER, or "
                       "init=random for fresh weights");
    if (!hasSafetensors(options.model, table.stem))
      throw InputError("init is `pretrained`, but {} has no weights: neither model.safetensors nor "
                       "model.safetensors.index.json; {}, or set init=random for fresh weights",
                       options.model.string(),
                       isFile(options.model / "pytorch_model.bin")
                           ? "convert its pytorch_model.bin with save_pretrained"
                           : "put them there");
    return {options.model, table};
  }

  /// Empty if they cannot be found, which does not hinder a resume.
  std::optional<std::string> startingWeights() const {
    if (options.from) {
      if (std::optional<fs::path> path = findCheckpoint(options.from->checkpoint))
        return hexadecimal(Checkpoint(*path).weightsFingerprint());
    } else if (options.init == Init::Random) {
      return "random";
    } else if (!options.model.empty() && hasSafetensors(options.model, "model")) {
      return hexadecimal(pretrainedWeights().read(nullptr));
    }
    return std::nullopt;
  }

  void checkSameRun(const Checkpoint &checkpoint) const {
    const RunState &saved = checkpoint.state();
    std::vector<Difference> differences =
        compareConfigs(saved.config, model.config()->string_view());
    for (Difference &difference : differences)
      difference.key = fmt::format("model ({} in its config)", difference.key);
    for (Difference &difference : compareSettings(saved.fixed, fixed))
      differences.push_back(std::move(difference));
    if (!differences.empty())
      throw InputError("cannot resume from {0}, as this is another run:{1}\nName another output. "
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
    start.state.fixed.insert(saved.fixed.begin(), saved.fixed.end()); // adds the starting weights

    Device *target = start.plan.steps > step ? &device() : nullptr;
    checkpoint.loadWeights(artifact, target);
    checkpoint.loadOptimizer(artifact, target);
    if (!target)
      return start;
    log.note("resuming from {}", checkpoint.path().string());
    for (const Difference &difference : compareSettings(saved.adjustable, start.state.adjustable))
      log.note("  {}", describe(difference));
    return ready(std::move(start), checkpoint.path());
  }

  const schema::Model &model;
  std::unique_ptr<Stepper> stepper;
  /// What a checkpoint must agree with to be resumed.
  Settings fixed;
};

} // namespace

Start startRun(const RunContext &context, const RunFolder &folder) {
  Starter starter(context);
  if (!folder.steps().empty())
    return starter.resume(folder);
  return context.options.from ? starter.startPhase() : starter.startFromModel();
}

} // namespace lfc::runtime
