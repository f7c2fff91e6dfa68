#include "runtime/profile/Describe.h"

#include "runtime/profile/Work.h"
#include "runtime/support/Json.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <map>

namespace lfc::runtime {
namespace {

/// Of matmuls, as BLAS writes them.
template <typename Matmul>
std::string describeMatmul(const Matmul &matmul, bool transposeA, int64_t m, int64_t k) {
  return fmt::format("{} m={} n={} k={} {}{}", EnumNameElementType(matmul.a()->type()), m,
                     *matmul.c()->shape()->rbegin(), k, transposeA ? 'T' : 'N',
                     matmul.transpose_b() ? 'T' : 'N');
}

std::string nameOf(const schema::Artifact &artifact, const schema::Task &task,
                   const schema::Command &command) {
  if (const schema::Launch *launch = command.operation_as_Launch())
    return artifact.kernels()->Get(launch->kernel())->name()->str();
  if (const schema::Gemm *gemm = command.operation_as_Gemm()) {
    const auto &a = *gemm->a()->shape();
    uint32_t rows = a.size() - 2, flip = gemm->transpose_a() ? 1 : 0;
    return (rows > 0 ? fmt::format("{} gemms ", a[0]) : "gemm ") +
           describeMatmul(*gemm, flip, a[rows + flip], a[rows + 1 - flip]);
  }
  if (const schema::GroupedGemm *gemm = command.operation_as_GroupedGemm()) {
    const auto &a = *gemm->a()->shape();
    uint32_t flip = gemm->sums_rows() ? 1 : 0;
    return "grouped gemm " + describeMatmul(*gemm, flip, a[flip], a[1 - flip]);
  }
  if (const schema::Collective *collective = command.operation_as_Collective())
    return fmt::format("{} of {}", EnumNameCollectiveKind(collective->kind()),
                       artifact.channels()->Get(collective->channel())->name()->string_view());
  if (const schema::Wait *wait = command.operation_as_Wait())
    return "wait for " + nameOf(artifact, task, *task.commands()->Get(wait->command()));
  return EnumNameOperation(command.operation_type());
}

/// A timing, with what the artifact says of it.
struct Event {
  Event(const Profile &profile, const Timing &timing) {
    const schema::Artifact &artifact = profile.artifact;
    const schema::Program &program = *artifact.programs()->Get(profile.pipelineRank);
    const schema::Invocation &invocation = timing.invocation;
    if (invocation.action() != schema::Action::Run) {
      uint32_t channel = program.transfers()->Get(invocation.index())->channel();
      name = (invocation.action() == schema::Action::Wait ? "wait for " : "start ") +
             artifact.channels()->Get(channel)->name()->str();
      return;
    }
    const schema::Task &own = *program.tasks()->Get(invocation.index());
    const schema::Command &command = *own.commands()->Get(timing.command);
    task = own.name()->str();
    kind = EnumNameOperation(command.operation_type());
    name = nameOf(artifact, own, command);
    location = artifact.locations()->Get(command.location())->str();
    flops = timing.share * command.flops();
    bytes = timing.share * static_cast<double>(command.bytes());
    Work work = workOf(command).value_or(Work());
    if (timing.isReplaced) {
      const schema::Replacement &replacement = *command.replacement();
      work = workOf(replacement);
      kind = "TensorCores";
      name = fmt::format("own {} {}", replacement.name()->string_view(), replacement.kind());
      flops = timing.share * work.flops;
      bytes = flops > 0 ? 0 : timing.share * work.bytes;
    }

    bool isFp8 = work.arithmetic == Arithmetic::Fp8 || work.arithmetic == Arithmetic::Fp8Blocks ||
                 work.arithmetic == Arithmetic::GroupedFp8;
    double peak = isFp8 ? artifact.target()->peak_fp8_flops() : profile.peakFlops;
    // Only a kernel's limit is shown in bytes.
    leastSeconds = timing.share * work.secondsAt(peak, flops > 0 ? 0 : profile.copyRate);
  }

  std::string task, kind = "Transfer", name, location = "pipeline";
  double flops = 0, bytes = 0;
  /// At the device's limit; 0 where unknown.
  double leastSeconds = 0;
};

/// Where the first number that follows a dot begins and ends, or else the text's end twice.
std::pair<size_t, size_t> findNumber(const std::string &text) {
  for (size_t dot = 0; (dot = text.find('.', dot)) != std::string::npos;)
    if (size_t end = std::min(text.find_first_not_of("0123456789", ++dot), text.size()); end > dot)
      return {dot, end};
  return {text.size(), text.size()};
}

/// `layers.3.mlp + layers.4.norm` becomes `layers.3`.
std::string layerOf(const std::string &location) {
  return location.substr(0, std::min(findNumber(location).second, location.find(' ')));
}

struct Cost {
  double calls = 0, seconds = 0, flops = 0, bytes = 0;
  /// Of the calls whose work is known: their time, and the least that it could be.
  double knownSeconds = 0, leastSeconds = 0;
};
using Table = std::map<std::string, Cost>;

/// Rates are shown only where a row has one kind of work.
std::string format(std::string_view title, const Table &table, int steps, double total) {
  std::vector<std::pair<std::string, Cost>> rows(table.begin(), table.end());
  std::ranges::sort(rows, std::greater(), [](auto &row) { return row.second.seconds; });
  std::string text = fmt::format("\n{:>10} {:>6} {:>6} {:>10} {:>8} {:>6}  {}\n", "ms", "%",
                                 "calls", "GFLOP/s", "GB/s", "limit", title);
  for (const auto &[name, cost] : rows) {
    auto rate = [time = cost.knownSeconds](double work, double other) {
      return work > 0 && other == 0 ? fmt::format("{:.1f}", work / time / 1e9) : "";
    };
    std::string limit = cost.leastSeconds > 0
                            ? fmt::format("{:.0f}%", 100 * cost.leastSeconds / cost.knownSeconds)
                            : "";
    text += fmt::format("{:10.3f} {:6.1f} {:6g} {:>10} {:>8} {:>6}  {}\n",
                        cost.seconds / steps * 1e3, 100 * cost.seconds / total, cost.calls / steps,
                        rate(cost.flops, cost.bytes), rate(cost.bytes, cost.flops), limit, name);
  }
  return text;
}

} // namespace

std::string inAnyLayer(std::string location) {
  for (auto found = findNumber(location); found.first < found.second; found = findNumber(location))
    location.replace(found.first, found.second - found.first, "*");
  return location;
}

std::string describeAsTable(const Profile &profile) {
  Table kinds, commands, layers;
  double total = 0;
  for (const Timing &timing : profile.timings) {
    Event event(profile, timing);
    for (Cost *row : {&kinds[event.kind], &commands[event.name + "  " + inAnyLayer(event.location)],
                      &layers[layerOf(event.location)]}) {
      ++row->calls;
      row->seconds += timing.seconds;
      row->flops += event.flops;
      row->bytes += event.bytes;
      row->knownSeconds += event.flops + event.bytes > 0 ? timing.seconds : 0;
      row->leastSeconds += event.leastSeconds;
    }
    total += timing.seconds;
  }
  std::string text;
  if (profile.artifact.programs()->size() > 1)
    text = fmt::format("{}pipeline rank {}\n", profile.pipelineRank > 0 ? "\n" : "",
                       profile.pipelineRank);
  text += fmt::format("A step takes {:.3f} ms on {}; its commands, timed one by one, {:.3f} ms.\n"
                      "The limits are {:.1f} GFLOP/s for matmuls and {:.1f} GB/s for kernels, "
                      "which those that work in a cache exceed.\n",
                      profile.stepSeconds * 1e3, profile.device, total / profile.steps * 1e3,
                      profile.peakFlops / 1e9, profile.copyRate / 1e9);
  return text + format("KIND", kinds, profile.steps, total) +
         format("COMMAND", commands, profile.steps, total) +
         format("LAYER", layers, profile.steps, total);
}

std::string describeAsEvents(const Profile &profile) {
  uint32_t rank = profile.pipelineRank;
  std::string text = dumpJson({{"ph", "M"},
                               {"name", "process_name"},
                               {"pid", rank},
                               {"args", {{"name", fmt::format("pipeline rank {}", rank)}}}}) +
                     ",";
  auto microseconds = [](double seconds) { return std::round(seconds * 1e9) / 1e3; };
  for (const Timing &timing : profile.timings) {
    Event event(profile, timing);
    nlohmann::json trace = {{"ph", "X"}, {"pid", rank}, {"tid", 0}, {"cat", event.kind}};
    trace["name"] = event.name;
    trace["ts"] = microseconds(timing.start);
    trace["dur"] = microseconds(timing.seconds);
    trace["args"] = {{"location", event.location},
                     {"task", event.task},
                     {"micro_batch", timing.invocation.micro_batch()},
                     {"flops", event.flops},
                     {"bytes", event.bytes}};
    text += "\n" + dumpJson(trace) + ",";
  }
  return text;
}

std::string traceOf(std::string events) {
  events.pop_back();
  return R"({"traceEvents":[)" + events + "]}\n";
}

} // namespace lfc::runtime
