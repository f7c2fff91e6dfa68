#include "runtime/train/Progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace lfc::runtime {
namespace {

constexpr uint64_t averagedSteps = 20;

void appendDuration(fmt::appender out, double seconds) {
  int64_t whole = std::llround(seconds);
  if (whole >= 3600)
    fmt::format_to(out, "{}h{:02}m", whole / 3600, whole / 60 % 60);
  else if (whole >= 60)
    fmt::format_to(out, "{}m{:02}s", whole / 60, whole % 60);
  else
    fmt::format_to(out, "{}s", whole);
}

} // namespace

void Progress::show(const StepRecord &record) {
  fmt::memory_buffer line; // whose own 500 bytes are enough
  fmt::appender out(line);
  auto text = [&] { return std::string_view(line.data(), line.size()); };
  fmt::format_to(out, "step {}/{}", record.step, steps);
  if (record.hasNoTarget()) {
    if (record.validationLoss)
      fmt::format_to(out, "  val_loss {:.4f}", *record.validationLoss);
    fmt::format_to(out, "  skipped: no target counts in it");
    return log.line(text());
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
  bool stays = stepsSeen == 1 || record.step == steps || record.validationLoss ||
               record.validationReward || record.skipped;
  if (!stays && secondsUnshown < (log.isTerminal() ? 0.1 : 2.0))
    return;
  secondsUnshown = 0;

  fmt::format_to(out, "  loss {:.4f}", record.loss);
  if (record.validationLoss)
    fmt::format_to(out, "  val_loss {:.4f}", *record.validationLoss);
  if (auto reward = std::ranges::find(record.metrics, "reward", &Metric::name);
      reward != record.metrics.end())
    fmt::format_to(out, "  reward {:.4g}", reward->value);
  if (record.validationReward)
    fmt::format_to(out, "  val_reward {:.4g}", *record.validationReward);
  fmt::format_to(out, "  {:.0f} tokens/s", stepTokens / stepSeconds);
  if (peakFlops > 0)
    fmt::format_to(out, "  {:.0f}% MFU", 100 * stepFlops / peakFlops / stepSeconds);
  fmt::format_to(out, "  ");
  appendDuration(out, stepSeconds * static_cast<double>(steps - record.step));
  fmt::format_to(out, " left");
  if (record.skipped)
    fmt::format_to(out, "  skipped: the loss or the gradient is not finite");
  if (stays)
    log.line(text());
  else
    log.status(text());
}

} // namespace lfc::runtime
