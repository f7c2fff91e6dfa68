#include "runtime/train/Plan.h"
#include "runtime/train/Train.h"

#include "runtime/checkpoint/Checkpoint.h"
#include "runtime/checkpoint/RunFolder.h"

namespace lfc::runtime {

void checkOptions(const RunOptions &options) {
  if (options.data.paths.empty())
    throw InputError("data.path is not set; name a .bin/.idx prefix, a blend or `random`");
  const OptimizerOptions &optimizer = options.optimizer;
  if (double lr = optimizer.lr.value_or(defaultLearningRate);
      optimizer.minLr > lr && optimizer.schedule != Schedule::Constant)
    throw InputError("optimizer.min_lr is {}, but must be at most optimizer.lr, which is {}",
                     *optimizer.minLr, lr);
  if (options.checkpoint.keepEvery && options.checkpoint.never())
    throw InputError("checkpoint.keep_every is {}, but checkpoint.every is `never`; drop one",
                     *options.checkpoint.keepEvery);
}

void checkRewards(const RunOptions &options) {
  if (options.policy.rewards.empty())
    throw InputError("task is grpo, but grpo.rewards is not set; name a function, as in "
                     "grpo.rewards=rewards.py:correct");
  for (const RewardOptions &reward : options.policy.rewards)
    if (!reward.function.empty() && !isFile(reward.source))
      throw InputError(
          "grpo.rewards has {}, which is no file; a path in a recipe is relative to the "
          "recipe",
          reward.source);
}

void checkNeedsNoGraph(const fs::path &model, const RunOptions &options) {
  for (const fs::path &start : {model, options.from ? options.from->checkpoint : "",
                                options.loraInit.value_or(""), options.reference.value_or("")})
    if (auto file = findTrainedFolder(start) / graphFile; !start.empty() && isFile(file))
      throw InputError("these weights were trained through {0}, so config.json may not describe "
                       "their model. To train them further, set graph={0}. To generate, evaluate "
                       "or export, make config.json describe the same model, and then move that "
                       "file",
                       file.string());
}

void checkSameModel(const schema::Model &model, const RunOptions &options) {
  if (!model.graph())
    checkNeedsNoGraph(options.model, options);
  if (!options.model.empty())
    checkModelConfig(options.model, options.modelOverrides, model);
}

// These are no errors, since a command may change the schedule of a recipe that has them.
void noteIdleOptions(const RunOptions &options, Log &log) {
  const OptimizerOptions &optimizer = options.optimizer;
  auto note = [&](bool isSet, const char *key, const char *reason) {
    if (isSet)
      log.note("note: optimizer.{} has no effect, as optimizer.schedule is {}", key, reason);
  };
  if (optimizer.schedule != Schedule::Wsd) {
    note(optimizer.decaySteps.has_value(), "decay_steps", "not wsd");
    note(optimizer.decayShape != DecayShape::Linear, "decay_shape", "not wsd");
  }
  if (optimizer.schedule == Schedule::Constant) {
    note(optimizer.minLr.has_value(), "min_lr", "constant");
    note(optimizer.scheduleSteps.has_value(), "schedule_steps", "constant");
  }
}

} // namespace lfc::runtime
