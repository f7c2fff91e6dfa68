#include "runtime/train/Progress.h"

#include <algorithm>
#include <cmath>

namespace lfc::runtime {
namespace {

constexpr uint64_t averagedSteps = 20;

void appendDuration(Line &line, double seconds) {
  int64_t whole = std::llround(seconds);
  if (whole >= 3600)
    line.append("{}h{:02}m", whole / 3600, whole / 60 % 60);
  else if (whole >= 60)
    line.append("{}m{:02}s", whole / 60, whole % 60);
  else
    line.append("{}s", whole);
}

} // namespace

void Progress::show(const StepRecord &record) {
  Line line;
  line.append("step {}/{}", record.step, steps);
  if (record.hasNoTarget()) {
    if (record.validationLoss)
      line.append("  val_loss {:.4f}", *record.validationLoss);
    line.append("  skipped: no target counts in it");
    return log.line(line.text());
  }
  // The first step touches memory for the first time, so the second starts the average afresh.
  uint64_t count = std::clamp<uint64_t>(stepsSeen++, 1, averagedSteps);
  auto average = [&](double &mean, double value) {
    mean += (value - mean) / static_cast<double>(count);
  };
  average(stepSeconds, record.seconds);
  average(stepTokens, static_cast<double>(record.inputTokens));
  average(stepFlops, record.flops);
  secondsUnshown += record.seconds;
  bool stays = stepsSeen == 1 || record.step == steps || record.validationLoss || record.skipped;
  if (!stays && secondsUnshown < (log.isTerminal() ? 0.1 : 2.0))
    return;
  secondsUnshown = 0;

  line.append("  loss {:.4f}", record.loss);
  if (record.validationLoss)
    line.append("  val_loss {:.4f}", *record.validationLoss);
  line.append("  {:.0f} tokens/s", stepTokens / stepSeconds);
  if (peakFlops > 0)
    line.append("  {:.0f}% MFU", 100 * stepFlops / peakFlops / stepSeconds);
  line.append("  ");
  appendDuration(line, stepSeconds * static_cast<double>(steps - record.step));
  line.append(" left");
  if (record.skipped)
    line.append("  skipped: the loss or the gradient is not finite");
  if (stays)
    log.line(line.text());
  else
    log.status(line.text());
}

} // namespace lfc::runtime
