#include "runtime/train/Plan.h"
#include "runtime/train/Schedule.h"
#include "runtime/train/Train.h"

#include "runtime/support/Error.h"

#include <cmath>
#include <limits>

namespace lfc::runtime {
namespace {

template <typename Value>
void require(bool condition, const char *key, Value value, std::string_view needed) {
  if (!condition)
    throw InputError("{} is {}, but must be {}", key, value, needed);
}

void requireSteps(const char *key, std::optional<int64_t> value, int64_t least = 1) {
  if (value)
    require(*value >= least && static_cast<uint64_t>(*value) <= maxSteps, key, *value,
            fmt::format("from {} to {}", least, maxSteps));
}

void requirePositive(const char *key, std::optional<double> value) {
  if (value)
    require(*value > 0 && std::isfinite(*value), key, *value, "a finite number above 0");
}

/// The step reads its scalars as f32.
void requireScalar(const char *key, std::optional<double> value) {
  if (value)
    require(*value >= 0 && *value <= std::numeric_limits<float>::max(), key, *value,
            "0 or more, and finite as an f32");
}

void checkData(const DataOptions &data) {
  if (data.paths.empty())
    throw InputError("data.path is not set; name a .bin/.idx prefix, a blend or `random`");
  double total = 0;
  for (const WeightedPath &path : data.paths) {
    requirePositive("a weight in data.path", path.weight);
    total += path.weight;
  }
  requirePositive("the sum of the weights in data.path", total);
  if (data.validationPath && data.validationShare)
    throw InputError("data.validation must be a path or a share, not both");
  if (std::optional<double> share = data.validationShare)
    require(*share > 0 && *share < 1, "data.validation", *share, "a share between 0 and 1");
}

void checkOptimizer(const OptimizerOptions &optimizer) {
  requireScalar("optimizer.lr", optimizer.lr);
  requireScalar("optimizer.min_lr", optimizer.minLr);
  requireScalar("optimizer.weight_decay", optimizer.weightDecay);
  requireScalar("optimizer.eps", optimizer.eps);
  require(optimizer.eps >= std::numeric_limits<float>::min(), "optimizer.eps", optimizer.eps,
          "above 0 as an f32");
  for (double beta : {optimizer.beta1, optimizer.beta2})
    require(beta >= 0 && static_cast<float>(beta) < 1, "one of optimizer.betas", beta,
            "0 or more, and below 1");
  if (std::optional<double> clip = optimizer.clipGradNorm)
    require(*clip >= 0, "optimizer.clip_grad_norm", *clip, "above 0, or 0 for no clipping");

  double lr = optimizer.lr.value_or(defaultLearningRate);
  if (optimizer.minLr && optimizer.schedule != Schedule::Constant)
    require(*optimizer.minLr <= lr, "optimizer.min_lr", *optimizer.minLr,
            fmt::format("at most optimizer.lr, which is {}", lr));
  requireSteps("optimizer.warmup_steps", optimizer.warmupSteps, 0);
  requireSteps("optimizer.schedule_steps", optimizer.scheduleSteps);
  requireSteps("optimizer.decay_steps", optimizer.decaySteps, 0);
}

void checkCheckpoints(const CheckpointOptions &checkpoint) {
  requireSteps("checkpoint.every", checkpoint.everySteps);
  requirePositive("checkpoint.every", checkpoint.everySeconds);
  requireSteps("checkpoint.keep", checkpoint.keep);
  requireSteps("checkpoint.keep_every", checkpoint.keepEvery);
  if (checkpoint.keepEvery && checkpoint.never())
    throw InputError("checkpoint.keep_every is {}, but checkpoint.every is `never`; drop one",
                     *checkpoint.keepEvery);
}

} // namespace

void checkOptions(const RunOptions &options) {
  if (options.steps && options.epochs)
    throw InputError("steps and epochs are both set; give only one");
  requireSteps("steps", options.steps);
  requirePositive("epochs", options.epochs);
  requirePositive("time_limit", options.timeLimitSeconds);
  requireSteps("eval.every", options.eval.every);
  requireSteps("eval.batches", options.eval.batches);
  checkData(options.data);
  checkOptimizer(options.optimizer);
  checkCheckpoints(options.checkpoint);
  if (options.output.empty())
    throw InputError("output is not set; name a folder for the run");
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
