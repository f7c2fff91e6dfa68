#include "runtime/train/Metrics.h"

#include "runtime/support/Pulse.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <cstring>
#include <fstream>

namespace lfc::runtime {
namespace {

constexpr std::string_view lineStart = R"({"step": )";

} // namespace

OutputFile continueLog(const fs::path &path, uint64_t lastStep) {
  OutputFile file(path);
  std::ifstream stream(path, std::ios::binary);
  uint64_t length = 0;
  for (std::string line; lastStep > 0 && std::getline(stream, line) && !stream.eof();) {
    uint64_t step = 0;
    if (line.starts_with(lineStart))
      std::from_chars(line.data() + lineStart.size(), line.data() + line.size(), step);
    if (step > lastStep)
      break;
    length += line.size() + 1;
    pulse::advance();
  }
  if (stream.bad() || !stream.is_open())
    throw RunError("cannot read {}: {}", path.string(), std::strerror(errno));
  file.truncate(length);
  return file;
}

MetricsFile::MetricsFile(const fs::path &path, uint64_t lastStep)
    : file(continueLog(path, lastStep)), events(path.parent_path() / "tensorboard", lastStep) {
  line.reserve(2048);
}

// The JSON library would allocate, which a step must not.
void MetricsFile::append(const StepRecord &record) {
  line.clear();
  auto out = std::back_inserter(line);
  auto writeToBoth = [&](std::string_view key, std::optional<float> value) {
    if (!value)
      return;
    events.add(key, *value);
    if (std::isfinite(*value))
      fmt::format_to(out, R"(, "{}": {})", key, *value);
    else // JSON has no infinity or NaN
      fmt::format_to(out, R"(, "{}": null)", key);
  };
  fmt::format_to(out, "{}{}", lineStart, record.step);
  writeToBoth("loss", record.loss);
  writeToBoth("grad_norm", record.gradNorm);
  fmt::format_to(out, R"(, "lr": {}, "tokens": {}, "total_tokens": {})", record.learningRate,
                 record.tokens, record.totalTokens);
  fmt::format_to(out, R"(, "input_tokens": {}, "padding": {:.4f})", record.inputTokens,
                 record.padding);
  writeToBoth("seconds", record.seconds);
  fmt::format_to(out, R"(, "device_bytes": {})", record.deviceBytes);
  for (const Metric &metric : record.metrics)
    writeToBoth(metric.name, metric.value);
  writeToBoth("val_loss", record.validationLoss);
  writeToBoth("val_accuracy", record.validationAccuracy);
  writeToBoth("val_reward", record.validationReward);
  file.write(line.append(record.skipped ? R"(, "skipped": true})" : "}").append("\n"));

  events.add("lr", static_cast<float>(record.learningRate));
  events.add("tokens_per_second",
             static_cast<float>(static_cast<double>(record.inputTokens) / record.seconds));
  events.add("total_tokens", static_cast<float>(record.totalTokens));
  events.add("padding", static_cast<float>(record.padding));
  events.endStep(record.step);
}

} // namespace lfc::runtime
