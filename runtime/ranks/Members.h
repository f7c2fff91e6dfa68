#pragma once

#include "runtime/artifact/Mesh.h"

#include <algorithm>
#include <set>

namespace lfc::runtime {

/// One rank's communicator on a channel.
struct Members {
  Members(const schema::Artifact &artifact, const schema::Channel &channel, int rank)
      : ranks{rank} {
    MeshPoint point(artifact, rank);
    auto spread = [&](uint32_t axis, uint32_t count, auto coordinate) {
      int stride = rankStride(artifact, axis);
      std::vector<int> wider;
      for (int member : ranks)
        for (uint32_t index = 0; index < count; ++index)
          wider.push_back(member + (coordinate(index) - point.coordinates()[axis]) * stride);
      ranks = std::move(wider);
    };
    if (const AxisList &listed = *channel.pipeline_ranks(); listed.size() != 0)
      spread(0, listed.size(), [&](int index) -> int { return listed[index]; });
    for (uint32_t axis : *channel.axes())
      spread(axis, artifact.mesh()->Get(axis)->size(), [](int index) { return index; });
    own = static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
  }

  int size() const { return static_cast<int>(ranks.size()); }

  /// Each member's rank in the job.
  std::vector<int> ranks;
  /// Which member this rank is.
  int own = 0;
};

/// Ranks that make their communicators in this order cannot deadlock: the members of the first
/// that is still to be made are all at it.
inline std::set<uint32_t> usedChannels(const schema::Program &program) {
  std::set<uint32_t> used;
  for (const schema::Transfer *transfer : *program.transfers())
    used.insert(transfer->channel());
  for (const schema::Task *task : *program.tasks())
    for (const schema::Command *command : *task->commands())
      if (const schema::Collective *collective = command->operation_as_Collective())
        used.insert(collective->channel());
  return used;
}

} // namespace lfc::runtime
