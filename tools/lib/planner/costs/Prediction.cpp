#include "tools/lib/planner/costs/Prediction.h"

#include "runtime/artifact/Mesh.h"
#include "runtime/artifact/Objectives.h"
#include "runtime/artifact/Tables.h"
#include "tools/lib/planner/costs/Step.h"

#include <fmt/core.h>

#include <cmath>

namespace lfc::costs {
namespace {

/// Times the tasks and transfers of one pipeline rank.
struct RankClock {
  /// Commands run in order, and each channel and each direction of copies has a stream beside them.
  TaskTime timeOf(const schema::Task &task) {
    const auto &commands = *task.commands();
    TaskTime time{std::vector<double>(commands.size())};
    std::vector<double> done(commands.size());
    std::map<int64_t, double> streams;
    double now = 0;
    auto waitUntil = [&](double moment) {
      time.spending.communication += std::max(0.0, moment - now);
      now = std::max(now, moment);
    };
    auto start = [&](uint32_t place, int64_t stream, double seconds) {
      done[place] = streams[stream] = std::max(now, streams[stream]) + seconds;
      if (!cluster.overlaps)
        waitUntil(done[place]);
    };

    for (uint32_t place = 0, resume = 0; place < commands.size(); time.ends[place++] = now) {
      const schema::Command &command = *commands[place];
      if (place < resume)
        continue;
      if (const schema::Replacement *replacement = preferredFor(command)) {
        double seconds = cluster.secondsFor(workOf(*replacement));
        (replacement->is_attention() ? time.spending.attention : time.spending.matmuls) += seconds;
        now += seconds;
        resume = place + replacement->commands();
      } else if (std::optional<Work> work = workOf(command)) {
        double seconds = cluster.secondsFor(*work);
        (!work->arithmetic                           ? time.spending.kernels
         : work->arithmetic == Arithmetic::Attention ? time.spending.attention
         : work->arithmetic == Arithmetic::Generated ? time.spending.fallbacks
                                                     : time.spending.matmuls) += seconds;
        now += seconds;
      } else if (const schema::Collective *collective = command.operation_as_Collective()) {
        Reach reach = reachFor(collective->channel());
        auto sent = static_cast<double>(ringCost(*collective, reach.members).second);
        LinkTime own = linkTimeOf(patternOf(collective->kind()), sent, reach, cluster);
        time.links = {time.links.within + own.within, time.links.between + own.between};
        start(place, collective->channel(), own.seconds());
      } else if (const schema::Copy *copy = command.operation_as_Copy()) {
        start(place, copy->source()->offset() < schema::hostBase ? -1 : -2,
              cluster.toHost.latency +
                  static_cast<double>(copy->source()->bytes()) / cluster.toHost.rate);
      } else if (const schema::Wait *wait = command.operation_as_Wait()) {
        waitUntil(done[wait->command()]);
      } else if (const schema::Repeat *repeat = command.operation_as_Repeat()) {
        resume = place + 1 + repeat->commands();
      } else { // the host reads routes
        waitUntil(now + 2 * cluster.toHost.latency);
      }
    }
    waitUntil(time.links.seconds());
    if (!time.ends.empty())
      time.ends.back() = now;
    return time;
  }

  double secondsOf(const schema::Transfer &transfer) const {
    // All replicas have a stage's message, and those furthest apart count.
    const runtime::AxisList &ends = *artifact.channels()->Get(transfer.channel())->pipeline_ranks();
    int64_t stageRanks = runtime::rankCount(artifact) / artifact.programs()->size();
    int64_t first = std::min(ends[0], ends[1]) * stageRanks;
    int64_t last = (std::max(ends[0], ends[1]) + 1) * stageRanks - 1;
    bool sharesHost = first / cluster.devicesPerHost == last / cluster.devicesPerHost;
    return linkTimeOf(Pattern::Pair, static_cast<double>(transfer.range()->bytes()),
                      {2, sharesHost ? 2 : 1}, cluster)
        .seconds();
  }

  Reach reachFor(uint32_t channel) {
    auto [found, isNew] = reaches.try_emplace(channel);
    if (isNew)
      found->second =
          reachOf(artifact, *artifact.channels()->Get(channel), rank, cluster.devicesPerHost);
    return found->second;
  }

  const schema::Artifact &artifact;
  const Cluster &cluster;
  uint32_t rank;
  std::map<uint32_t, Reach> reaches;
};

/// Every prompt and completion is as long as it may be.
void addSampling(const schema::Artifact &artifact, Prediction &prediction) {
  const schema::Program &program = *artifact.programs()->Get(0);
  const schema::Generation &generation = *artifact.generation();
  const schema::Rollouts &rollouts = *artifact.rollouts();
  auto secondsOf = [&](std::string_view entry) {
    double seconds = 0;
    for (const schema::Invocation *invocation : *findEntry(program, entry)->invocations())
      seconds += prediction.tasks[0][invocation->index()].seconds();
    return seconds;
  };
  DecodeStep &decode = prediction.decode.emplace(DecodeStep{secondsOf("decode")});
  forEachCommand(
      program, *findEntry(program, "decode"), [&](const schema::Command &command, uint64_t) {
        const schema::Replacement *replacement = preferredFor(command);
        decode.bytes +=
            (replacement ? workOf(*replacement) : workOf(command).value_or(Work())).bytes;
      });

  auto inRuns = [](uint64_t count, uint64_t run) { return std::ceil(double(count) / double(run)); };
  const uint64_t replicas = runtime::MeshPoint(artifact, 0).countOver(*artifact.replica_axes());
  const double waves = inRuns(artifact.global_batch_size() / replicas, generation.sequences());
  const double chunks =
      inRuns(artifact.seq_length() - rollouts.max_tokens(), generation.chunk_length());
  const double prompt = chunks * (secondsOf("prefill") / double(rollouts.generations()) +
                                  (rollouts.generations() > 1 ? secondsOf("copy_cache") : 0));
  prediction.spending.sampling =
      (secondsOf("clear_cache") +
       waves * (prompt + double(rollouts.max_tokens()) * decode.seconds)) /
      double(rollouts.iterations());
}

} // namespace

Prediction predictStep(const schema::Artifact &artifact, const Cluster &cluster) {
  Prediction prediction;
  std::vector<Durations> durations;
  Spending &mean = prediction.spending;
  double share = 1.0 / artifact.programs()->size();
  for (const schema::Program *program : *artifact.programs()) {
    RankClock clock{artifact, cluster, static_cast<uint32_t>(durations.size())};
    Durations &own = durations.emplace_back();
    std::vector<TaskTime> &tasks = prediction.tasks.emplace_back();
    for (const schema::Task *task : *program->tasks())
      own.tasks.push_back(tasks.emplace_back(clock.timeOf(*task)).seconds());
    for (const schema::Transfer *transfer : *program->transfers())
      own.transfers.push_back(clock.secondsOf(*transfer));
    for (const schema::Invocation *invocation : stepInvocations(*program))
      if (invocation->action() == schema::Action::Run)
        for (auto part : {&Spending::matmuls, &Spending::attention, &Spending::fallbacks,
                          &Spending::kernels, &Spending::communication})
          mean.*part += share * tasks[invocation->index()].spending.*part;
  }
  prediction.timeline = play(artifact, durations);
  mean.idle = prediction.timeline.idleShare() * prediction.stepSeconds();
  if (artifact.rollouts())
    addSampling(artifact, prediction);
  return prediction;
}

std::vector<std::string> assumptionsOf(const schema::Artifact &artifact, const Cluster &cluster,
                                       const Prediction &prediction) {
  bool isF32 = artifact.precision()->string_view() == "f32";
  std::vector<std::string> sentences = {
      cluster.source,
      fmt::format("A command takes the longer of its arithmetic ({:.3g} TFLOP/s in a rank's {} "
                  "matmuls, {:.3g} in attention) and of its bytes ({:.4g} GB/s).",
                  cluster.rateOf(isF32 ? Arithmetic::F32 : Arithmetic::Bf16) / 1e12,
                  isF32 ? "f32" : "bf16", cluster.rateOf(Arithmetic::Attention) / 1e12,
                  cluster.memoryRate / 1e9)};
  bool hasPreferred = false, hasCandidates = false;
  for (const schema::Program *program : *artifact.programs())
    forEachStepCommand(*program, [&](const schema::Command &command, uint64_t) {
      (preferredFor(command) ? hasPreferred : hasCandidates) |= command.replacement() != nullptr;
    });
  if (hasPreferred)
    sentences.push_back(fmt::format(
        "lfc's own tensor-core kernels reach {:.3g} TFLOP/s in matmuls and {:.3g} in attention.",
        cluster.rateOf(Arithmetic::OwnMatmul) / 1e12,
        cluster.rateOf(Arithmetic::OwnAttention) / 1e12));
  if (hasCandidates)
    sentences.emplace_back("Where the first load times lfc's kernels against a library, the "
                           "library is counted.");
  if (prediction.spending.fallbacks > 0)
    sentences.push_back(fmt::format(
        "Fallbacks, the matmuls and attention that use no tensor cores, reach {:.3g} TFLOP/s.",
        cluster.rateOf(Arithmetic::Generated) / 1e12));
  if (runtime::rankCount(artifact) > 1)
    sentences.push_back(fmt::format(
        "A host has {} consecutive ranks. Each sends {:.3g} GB/s within it and {:.3g} GB/s out of "
        "it, with no congestion and no stragglers. {}",
        cluster.devicesPerHost, cluster.withinHost.rate / 1e9, cluster.betweenHosts.rate / 1e9,
        cluster.overlaps ? "Collectives do not slow the arithmetic beside them."
                         : "Nothing hides a collective."));
  if (std::ranges::any_of(*artifact.programs(), &schema::Program::host_bytes))
    sentences.push_back(
        fmt::format("Offloading moves {:.3g} GB/s each way.", cluster.toHost.rate / 1e9));
  if (findOutput(artifact, "busiest_expert"))
    sentences.emplace_back("Experts are evenly loaded.");
  if (artifact.packed() || artifact.extents()->size() > 0)
    sentences.emplace_back(
        "Every sample has seq_length tokens, and all count. Shorter ones take less.");
  if (artifact.rollouts())
    sentences.emplace_back(
        "Every completion has max_tokens, and each decode step reads a full cache. "
        "Rewards take no time.");
  if (artifact.target()->name()->string_view().starts_with("emulated:"))
    sentences.emplace_back("Kernels are the CPU's own, though emulated ones are far slower.");
  sentences.emplace_back("Reading data, validating and saving take no time.");
  return sentences;
}

} // namespace lfc::costs
