#include "tools/lib/planner/costs/Calibration.h"

#include "runtime/artifact/Mesh.h"
#include "tools/lib/planner/costs/Traffic.h"

#include <fmt/core.h>

namespace lfc::costs {
namespace {

struct Sample {
  Work work;
  double seconds = 0;
};

const schema::Command *commandOf(const runtime::Profile &profile, const runtime::Timing &timing) {
  if (timing.invocation.action() != schema::Action::Run)
    return nullptr;
  const schema::Program &program = *profile.artifact.programs()->Get(profile.pipelineRank);
  return program.tasks()->Get(timing.invocation.index())->commands()->Get(timing.command);
}

std::vector<Sample> samplesOf(const runtime::Profile &profile) {
  // Commands take longer one by one than in a plain step, which one rank alone can tell.
  double total = 0;
  for (const runtime::Timing &timing : profile.timings)
    total += timing.seconds;
  double scale =
      runtime::rankCount(profile.artifact) == 1 ? profile.stepSeconds * profile.steps / total : 1;
  std::vector<Sample> samples;
  for (const runtime::Timing &timing : profile.timings)
    if (const schema::Command *command = commandOf(profile, timing))
      if (std::optional<Work> work =
              timing.isReplaced ? workOf(*command->replacement()) : workOf(*command);
          work && work->flops + work->bytes > 0 && timing.share != 0) {
        double seconds = scale * timing.seconds / timing.share; // as for a full micro-batch
        samples.push_back({*work, std::max(seconds - defaultCommandSeconds, seconds / 2)});
      }
  return samples;
}

/// Of the samples that `counts`, together; 0 if there are none.
double meanRate(const std::vector<Sample> &samples, double Work::*amount, const auto &counts) {
  double total = 0, seconds = 0;
  for (const Sample &sample : samples)
    if (counts(sample)) {
      total += sample.work.*amount;
      seconds += sample.seconds;
    }
  return seconds > 0 ? total / seconds : 0;
}

/// A collective is seen to end only when it is waited for, and may wait for other ranks, so the
/// fastest of the large rings comes nearest to its link's rate.
void addLinks(const runtime::Profile &profile, ClusterFile &file) {
  constexpr uint64_t leastBytes = 1 << 20;
  std::map<uint32_t, const runtime::Timing *> starts;
  for (const runtime::Timing &timing : profile.timings) {
    const schema::Command *command = commandOf(profile, timing);
    if (command && command->operation_as_Collective())
      starts[timing.command] = &timing;
    const schema::Wait *wait = command ? command->operation_as_Wait() : nullptr;
    auto start = wait ? starts.extract(wait->command()) : decltype(starts)::node_type();
    if (!start)
      continue;
    const schema::Collective &collective =
        *commandOf(profile, *start.mapped())->operation_as_Collective();
    Reach reach = reachOf(profile.artifact, *profile.artifact.channels()->Get(collective.channel()),
                          profile.pipelineRank, profile.ranksOnHost);
    uint64_t sent = ringCost(collective, reach.members).second;
    double seconds = timing.start + timing.seconds - start.mapped()->start;
    if (patternOf(collective.kind()) != Pattern::Ring || sent < leastBytes || seconds <= 0)
      continue;
    double &rate = file.values[reach.leavesHost() ? "gigabytes_per_second.between_hosts"
                                                  : "gigabytes_per_second.within_host"];
    auto links = static_cast<double>(reach.leavesHost() ? reach.onHost : 1);
    rate = std::max(rate, static_cast<double>(sent) / links / seconds / 1e9);
  }
}

} // namespace

ClusterFile calibrate(const runtime::Profile &profile) {
  const schema::Target &target = *profile.artifact.target();
  ClusterFile file{.target = target.name()->str()};
  if (profile.ranksOnHost < runtime::rankCount(profile.artifact))
    file.values["devices_per_host"] = profile.ranksOnHost;
  // A CPU's rates are its whole host's.
  double sharers = target.device() == schema::DeviceKind::Host ? profile.ranksOnHost : 1;

  std::vector<Sample> samples = samplesOf(profile);
  double memory =
      meanRate(samples, &Work::bytes, [](const Sample &each) { return !each.work.arithmetic; });
  if (memory > 0)
    file.values["gigabytes_per_second.memory"] = sharers * memory / 1e9;
  for (size_t kind = 0; kind < arithmeticNames.size(); ++kind) {
    // A matmul whose bytes explain its time says nothing of the arithmetic.
    double rate = meanRate(samples, &Work::flops, [&](const Sample &each) {
      return each.work.arithmetic == static_cast<Arithmetic>(kind) &&
             (memory == 0 || each.work.bytes / memory < each.seconds);
    });
    if (rate > 0)
      file.values[fmt::format("tflops.{}", arithmeticNames[kind])] = sharers * rate / 1e12;
  }
  addLinks(profile, file);
  return file;
}

} // namespace lfc::costs
