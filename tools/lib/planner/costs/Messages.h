// How long collectives and transfers take. Consecutive ranks share a host, and each device has a
// link of its own to other hosts.

#pragma once

#include "tools/lib/planner/costs/Cluster.h"

namespace lfc::costs {

/// A communicator's members, and how many of them share a host.
struct Reach {
  int64_t members = 1, onHost = 1;

  bool leavesHost() const { return onHost < members; }
};

/// As the first rank of a pipeline rank sees the channel.
Reach reachOf(const schema::Artifact &artifact, const schema::Channel &channel,
              uint32_t pipelineRank, int64_t devicesPerHost);

enum class Pattern {
  /// There is a ring through each of a host's links, so they share what leaves the host.
  Ring,
  /// Each member sends equal parts to all others.
  Scatter,
  /// Each sends all to one other, and the slowest of those counts.
  Pair
};

Pattern patternOf(schema::CollectiveKind kind);

/// How long an exchange occupies each kind of link, which work side by side.
struct LinkTime {
  double within = 0, between = 0;

  double seconds() const { return std::max(within, between); }
};

/// Where each member sends `bytes` in all.
LinkTime linkTimeOf(Pattern pattern, double bytes, Reach reach, const Cluster &cluster);

} // namespace lfc::costs
