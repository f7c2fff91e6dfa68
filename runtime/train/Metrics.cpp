#include "runtime/train/Metrics.h"

#include "runtime/support/Log.h"

#include <array>
#include <charconv>
#include <cmath>
#include <string>

namespace lfc::runtime {
namespace {

constexpr std::string_view lineStart = R"({"step": )";

/// The length of the whole lines that precede the first one after `lastStep`.
size_t lengthUpTo(std::string_view text, uint64_t lastStep) {
  size_t length = 0;
  for (size_t end = text.find('\n'); end != std::string_view::npos; end = text.find('\n', length)) {
    std::string_view line = text.substr(length, end - length);
    uint64_t step = 0;
    if (line.starts_with(lineStart))
      std::from_chars(line.data() + lineStart.size(), line.data() + line.size(), step);
    if (step > lastStep)
      break;
    length = end + 1;
  }
  return length;
}

/// JSON has no infinity or NaN.
void appendNumber(Line &line, std::string_view key, float value) {
  if (std::isfinite(value))
    line.append(R"(, "{}": {})", key, value);
  else
    line.append(R"(, "{}": null)", key);
}

void appendNumber(Line &line, std::string_view key, std::optional<float> value) {
  if (value)
    appendNumber(line, key, *value);
}

void appendEvent(EventFile &events, const StepRecord &record) {
  std::array<EventFile::Scalar, EventFile::mostScalars> scalars;
  size_t count = 0;
  auto add = [&](std::string_view tag, std::optional<double> value) {
    if (value && count < scalars.size())
      scalars.at(count++) = {tag, static_cast<float>(*value)};
  };
  add("loss", record.loss);
  add("grad_norm", record.gradNorm);
  add("lr", record.learningRate);
  add("tokens_per_second", static_cast<double>(record.inputTokens) / record.seconds);
  add("total_tokens", record.totalTokens);
  add("seconds", record.seconds);
  add("padding", record.padding);
  add("val_loss", record.validationLoss);
  add("val_accuracy", record.validationAccuracy);
  for (const Metric &metric : record.metrics)
    add(metric.name, metric.value);
  events.append(record.step, std::span(scalars).first(count));
}

} // namespace

MetricsFile::MetricsFile(const std::filesystem::path &path, uint64_t lastStep)
    : file(path), events(path.parent_path() / "tensorboard", lastStep) {
  file.truncate(lastStep == 0 ? 0 : lengthUpTo(readFile(path), lastStep));
}

void MetricsFile::append(const StepRecord &record) {
  Line line;
  line.append("{}{}", lineStart, record.step);
  appendNumber(line, "loss", record.loss);
  appendNumber(line, "grad_norm", record.gradNorm);
  line.append(R"(, "lr": {}, "tokens": {}, "total_tokens": {})", record.learningRate, record.tokens,
              record.totalTokens);
  line.append(R"(, "input_tokens": {}, "padding": {:.4f})", record.inputTokens, record.padding);
  appendNumber(line, "seconds", static_cast<float>(record.seconds));
  line.append(R"(, "device_bytes": {})", record.deviceBytes);
  for (const Metric &metric : record.metrics)
    appendNumber(line, metric.name, metric.value);
  appendNumber(line, "val_loss", record.validationLoss);
  appendNumber(line, "val_accuracy", record.validationAccuracy);
  if (record.skipped)
    line.append(R"(, "skipped": true)");
  line.append("}}\n");
  file.write(line.text());
  appendEvent(events, record);
}

} // namespace lfc::runtime
