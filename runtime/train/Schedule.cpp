#include "runtime/train/Schedule.h"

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
