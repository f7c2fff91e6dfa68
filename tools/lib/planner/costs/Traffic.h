// What collectives and transfers send, and how long that takes. Consecutive ranks share a host, and
// each device has a link of its own to other hosts.

#pragma once

#include "tools/lib/planner/costs/Cluster.h"

namespace lfc::costs {

struct Traffic {
  std::string channel;
  std::string_view kind; ///< such as `all-reduce`; `transfer` for a message between stages
  uint64_t bytes = 0;
  /// The mesh's axes along which it travels.
  std::vector<std::string> axes;
};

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

/// The collective's name, and the bytes that each of n members sends round a ring.
std::pair<std::string_view, uint64_t> ringCost(const schema::Collective &collective, uint64_t n);

/// What one rank of a pipeline rank sends in a training step, if collectives go round a ring and
/// experts' loads are even. Sorted by channel and kind.
std::vector<Traffic> stepTraffic(const schema::Artifact &artifact, uint32_t pipelineRank);

} // namespace lfc::costs
