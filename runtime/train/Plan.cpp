#include "runtime/train/Plan.h"

#include "runtime/support/Error.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lfc::runtime {
namespace {

/// Falls from 1 to 0 as `progress` goes from 0 to 1.
double remainingShare(DecayShape shape, double progress) {
  if (shape == DecayShape::Cosine)
    return (1 + std::cos(std::numbers::pi * progress)) / 2;
  return 1 - (shape == DecayShape::OneMinusSqrt ? std::sqrt(progress) : progress);
}

} // namespace

Plan planRun(const RunOptions &options, const Dataset &data, uint64_t batchSize,
             const Position &position, uint64_t iterations) {
  if (options.steps) {
    uint64_t steps = *options.steps;
    if (steps < position.step)
      throw InputError("steps is {}, but the run in {} has already saved step {}; ask for at least "
                       "that many, or name another output",
                       steps, options.output.string(), position.step);
    return {steps, std::numeric_limits<uint64_t>::max(), {options.optimizer, steps}};
  }

  if (!data.epochSequences())
    throw InputError("data.path: `random` data is endless, so it has no epochs; set steps");
  double epochs = options.epochs.value_or(1);
  auto epochSequences = static_cast<double>(*data.epochSequences());
  // The upper bound only keeps the conversion defined: it is more than `maxSteps` batches.
  auto sequences =
      static_cast<uint64_t>(std::clamp(std::round(epochs * epochSequences), 1.0, 0x1p63));
  uint64_t endSequence = position.firstSequence + sequences;
  if (endSequence < position.sequence)
    throw InputError("epochs is {}, but the run in {} has already saved step {}, after {:.4g} "
                     "epochs; ask for at least that many, or name another output",
                     epochs, options.output.string(), position.step,
                     static_cast<double>(position.sequence - position.firstSequence) /
                         epochSequences);
  uint64_t batches = (position.step + iterations - 1) / iterations +
                     data.batchCount(position.sequence, endSequence, batchSize);
  uint64_t steps = std::min(batches, maxSteps + 1) * iterations;
  if (steps > maxSteps)
    throw InputError("epochs is {}, which takes more than the {} steps that a run may have", epochs,
                     maxSteps);
  return {steps, endSequence, {options.optimizer, steps}};
}

LearningRate::LearningRate(const OptimizerOptions &options, uint64_t runSteps)
    : schedule(options.schedule), decayShape(options.decayShape),
      peak(options.lr.value_or(defaultLearningRate)), least(options.minLr.value_or(peak / 10)),
      warmupSteps(options.warmupSteps), scheduleSteps(options.scheduleSteps.value_or(runSteps)),
      decaySteps(options.decaySteps.value_or(std::max<uint64_t>(1, scheduleSteps / 10))) {
  if (schedule == Schedule::Wsd && decaySteps > scheduleSteps)
    throw InputError("optimizer.decay_steps is {}, but the schedule has only {} steps; lower it, "
                     "or raise optimizer.schedule_steps",
                     decaySteps, scheduleSteps);
}

double LearningRate::at(uint64_t step) const {
  if (step <= warmupSteps)
    return peak * static_cast<double>(step) / static_cast<double>(warmupSteps);
  bool wsd = schedule == Schedule::Wsd;
  uint64_t start = wsd ? std::max(warmupSteps, scheduleSteps - decaySteps) : warmupSteps;
  if (schedule == Schedule::Constant || step <= start)
    return peak;
  if (step >= scheduleSteps)
    return least;
  DecayShape shape = wsd                            ? decayShape
                     : schedule == Schedule::Cosine ? DecayShape::Cosine
                                                    : DecayShape::Linear;
  double progress = static_cast<double>(step - start) / static_cast<double>(scheduleSteps - start);
  return least + (peak - least) * remainingShare(shape, progress);
}

} // namespace lfc::runtime
