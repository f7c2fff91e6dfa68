#include "tools/lib/planner/costs/Traffic.h"

#include "runtime/artifact/Mesh.h"
#include "runtime/device/Handover.h"
#include "tools/lib/planner/costs/Step.h"

#include <cmath>
#include <ranges>

namespace lfc::costs {
namespace {

/// What the busiest of n members sends.
uint64_t handoverBytes(const schema::Collective &collective, uint64_t n) {
  std::vector<uint64_t> sent(n);
  runtime::forEachHandoverMessage(collective, [&](const runtime::HandoverMessage &message) {
    sent[message.from] += message.from != message.to ? message.bytes : 0;
  });
  return std::ranges::max(sent);
}

std::vector<std::string> axesOf(const schema::Artifact &artifact, const schema::Channel &channel) {
  std::vector<std::string> names;
  if (channel.pipeline_ranks()->size() > 1)
    names.push_back(artifact.mesh()->Get(0)->name()->str());
  for (uint32_t axis : *channel.axes())
    names.push_back(artifact.mesh()->Get(axis)->name()->str());
  return names;
}

uint64_t memberCount(const schema::Artifact &artifact, const schema::Channel &channel) {
  uint64_t stages = std::max(1U, channel.pipeline_ranks()->size());
  return stages * runtime::MeshPoint(artifact, 0).countOver(*channel.axes());
}

} // namespace

Reach reachOf(const schema::Artifact &artifact, const schema::Channel &channel,
              uint32_t pipelineRank, int64_t devicesPerHost) {
  int64_t stageRanks = runtime::rankCount(artifact) / artifact.programs()->size();
  int64_t own = pipelineRank * stageRanks, hostStart = own - own % devicesPerHost;
  auto isMember = [&](int64_t rank) {
    runtime::MeshPoint point(artifact, static_cast<int>(rank));
    const runtime::AxisList &stages = *channel.pipeline_ranks(), &axes = *channel.axes();
    for (uint32_t axis = 1; axis < artifact.mesh()->size(); ++axis)
      if (point.coordinates()[axis] != 0 && std::count(axes.begin(), axes.end(), axis) == 0)
        return false;
    return point.pipelineRank() == pipelineRank ||
           std::count(stages.begin(), stages.end(), point.pipelineRank()) > 0;
  };
  Reach reach{static_cast<int64_t>(memberCount(artifact, channel)), 0};
  int64_t hostEnd = std::min<int64_t>(hostStart + devicesPerHost, runtime::rankCount(artifact));
  for (int64_t rank = hostStart; rank < hostEnd; ++rank)
    reach.onHost += isMember(rank) ? 1 : 0;
  return reach;
}

Pattern patternOf(schema::CollectiveKind kind) {
  using enum schema::CollectiveKind;
  if (kind == AllReduce || kind == AllGather || kind == ReduceScatter)
    return Pattern::Ring;
  return kind == Permute ? Pattern::Pair : Pattern::Scatter;
}

LinkTime linkTimeOf(Pattern pattern, double bytes, Reach reach, const Cluster &cluster) {
  if (reach.members <= 1)
    return {};
  auto members = static_cast<double>(reach.members), onHost = static_cast<double>(reach.onHost);
  double inside = bytes, outside = bytes, hops = 1;
  if (pattern == Pattern::Ring) {
    outside = bytes / onHost;
    hops = std::ceil(std::log2(members)); // short messages go by a tree
  } else if (pattern == Pattern::Scatter) {
    inside = bytes * (onHost - 1) / (members - 1);
    outside = bytes - inside;
  }
  auto over = [&](const Link &link, double sent) { return hops * link.latency + sent / link.rate; };
  return {reach.onHost > 1 ? over(cluster.withinHost, inside) : 0,
          reach.leavesHost() ? over(cluster.betweenHosts, outside) : 0};
}

std::pair<std::string_view, uint64_t> ringCost(const schema::Collective &collective, uint64_t n) {
  auto allButOwn = [n](uint64_t bytes) { return bytes - bytes / n; };
  uint64_t source = collective.source()->bytes();
  switch (collective.kind()) {
  case schema::CollectiveKind::AllReduce:
    return {"all-reduce", 2 * allButOwn(source)};
  case schema::CollectiveKind::AllGather:
    return {"all-gather", allButOwn(collective.target()->bytes())};
  case schema::CollectiveKind::ReduceScatter:
    return {"reduce-scatter", allButOwn(source)};
  case schema::CollectiveKind::AllToAll:
    return {"all-to-all", allButOwn(source)};
  case schema::CollectiveKind::ToExperts: // if loads are even
    return {"to experts", allButOwn(source)};
  case schema::CollectiveKind::FromExperts:
    return {"from experts", allButOwn(collective.target()->bytes())};
  case schema::CollectiveKind::ToOwners:
    return {"to owners", handoverBytes(collective, n)};
  case schema::CollectiveKind::FromOwners:
    return {"from owners", handoverBytes(collective, n)};
  case schema::CollectiveKind::Permute:
    break;
  }
  return {"permute", source};
}

std::vector<Traffic> stepTraffic(const schema::Artifact &artifact, uint32_t pipelineRank) {
  const schema::Program &program = *artifact.programs()->Get(pipelineRank);
  std::map<std::pair<std::string_view, std::string_view>, Traffic> sent;
  auto add = [&](const schema::Channel &channel, std::string_view kind, uint64_t bytes) {
    Traffic &traffic = sent[{channel.name()->string_view(), kind}];
    if (traffic.kind.empty())
      traffic = {channel.name()->str(), kind, 0, axesOf(artifact, channel)};
    traffic.bytes += bytes;
  };
  forEachStepCommand(program, [&](const schema::Command &command, uint64_t runs) {
    if (const schema::Collective *collective = command.operation_as_Collective()) {
      const schema::Channel &channel = *artifact.channels()->Get(collective->channel());
      auto [kind, bytes] = ringCost(*collective, memberCount(artifact, channel));
      add(channel, kind, runs * bytes);
    }
  });
  for (const schema::Invocation *invocation : stepInvocations(program)) {
    if (invocation->action() != schema::Action::Start)
      continue;
    const schema::Transfer &transfer = *program.transfers()->Get(invocation->index());
    if (sends(artifact, pipelineRank, transfer))
      add(*artifact.channels()->Get(transfer.channel()), "transfer", transfer.range()->bytes());
  }

  auto traffic = std::views::values(sent);
  return {traffic.begin(), traffic.end()};
}

} // namespace lfc::costs
