#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <string>
#include <string_view>
#include <vector>

namespace lfc::costs {

struct Traffic {
  std::string channel;
  std::string_view kind; ///< such as `all-reduce`; `transfer` for a message between stages
  uint64_t bytes = 0;
  /// The mesh's axes along which it travels.
  std::vector<std::string> axes;
};

uint64_t memberCount(const schema::Artifact &artifact, const schema::Channel &channel);

/// The collective's name, and the bytes that each of n members sends round a ring.
std::pair<std::string_view, uint64_t> ringCost(const schema::Collective &collective, uint64_t n);

/// What one rank of a pipeline rank sends in a training step, if collectives go round a ring and
/// experts' loads are even. Sorted by channel and kind.
std::vector<Traffic> stepTraffic(const schema::Artifact &artifact, uint32_t pipelineRank);

} // namespace lfc::costs
