#include "runtime/train/Advance.h"

#include "runtime/support/Pulse.h"

#include <cmath>

namespace lfc::runtime {

StepRecord advance(Start &start, const Batch &batch, std::optional<Batch> next) {
  Position &position = start.state.position;
  pulse::step = ++position.step;
  double learningRate = start.plan.learningRate.at(position.step);
  // Without a target there is no loss, yet momentum and weight decay would move the weights.
  StepResult result{.loss = NAN, .gradNorm = NAN};
  if (batch.data->sizeOf(batch.position, batch.sequences).targets > 0)
    result = start.stepper->train(batch, position.step, position.updates + 1, learningRate, next);
  position.sequence += batch.sequences;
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
