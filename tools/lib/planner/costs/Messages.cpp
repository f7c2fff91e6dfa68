#include "tools/lib/planner/costs/Messages.h"

#include "runtime/artifact/Mesh.h"
#include "tools/lib/planner/costs/Traffic.h"

#include <cmath>

namespace lfc::costs {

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

} // namespace lfc::costs
