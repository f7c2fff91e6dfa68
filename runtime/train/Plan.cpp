#include "runtime/train/Plan.h"

#include "runtime/support/Error.h"

#include <algorithm>
#include <cmath>

namespace lfc::runtime {

Plan planRun(const RunOptions &options, const Dataset &data, uint64_t batchSize,
             const Position &position) {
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
  uint64_t steps = position.step + data.batchCount(position.sequence, endSequence, batchSize);
  if (steps > maxSteps)
    throw InputError("epochs is {}, which takes more than the {} steps that a run may have", epochs,
                     maxSteps);
  return {steps, endSequence, {options.optimizer, steps}};
}

} // namespace lfc::runtime
