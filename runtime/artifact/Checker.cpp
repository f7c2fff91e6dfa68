#include "runtime/artifact/Checker.h"

#include "runtime/support/Error.h"

#include <algorithm>
#include <set>
#include <span>

namespace lfc::runtime::verify {

using namespace schema;

void Checker::fail(fmt::string_view format, fmt::format_args args) const {
  std::string place;
  if (pipelineRank >= 0 && artifact.programs()->size() > 1)
    place = fmt::format("pipeline rank {}: ", pipelineRank);
  if (task)
    place += fmt::format("command {} of task {}: ", command, task->name()->string_view());
  throw InputError("{} is not a valid artifact: {}{}; compile it again", name, place,
                   fmt::vformat(format, args));
}

uint64_t Checker::verifyAxes(std::string_view what, const AxisList &axes,
                             std::vector<uint32_t> &taken) const {
  uint64_t count = 1;
  for (uint32_t axis : axes) {
    require(axis < artifact.mesh()->size(), "{} names axis {} of {}", what, axis,
            artifact.mesh()->size());
    require(axis != 0, "{} names the pipeline's axis", what);
    require(std::ranges::count(taken, axis) == 0, "{} names axis {} twice", what, axis);
    taken.push_back(axis);
    count *= artifact.mesh()->Get(axis)->size();
  }
  return count;
}

uint64_t Checker::verifyAxes(std::string_view what, const AxisList &axes) const {
  std::vector<uint32_t> taken;
  return verifyAxes(what, axes, taken);
}

void Checker::verifyPipelineRanks(std::string_view what,
                                  const flatbuffers::Vector<uint32_t> &ranks) const {
  std::set<uint32_t> seen;
  for (uint32_t rank : ranks) {
    require(rank < artifact.programs()->size(), "{} names pipeline rank {} of {}", what, rank,
            artifact.programs()->size());
    require(seen.insert(rank).second, "{} names pipeline rank {} twice", what, rank);
  }
}

void Checker::verifyInArena(const Program &program, std::string_view what, uint64_t offset,
                            uint64_t bytes, uint64_t alignment) const {
  require(add(offset, bytes) <= program.arena_bytes(),
          "{} takes {} bytes at offset {}, outside the arena of {}", what, bytes, offset,
          program.arena_bytes());
  require(offset % alignment == 0, "{} lies at offset {}, which is not a multiple of {}", what,
          offset, alignment);
}

void Checker::verifyInMemory(const Program &program, std::string_view what, uint64_t offset,
                             uint64_t bytes, uint64_t alignment) const {
  if (offset < hostBase)
    return verifyInArena(program, what, offset, bytes, alignment);
  require(add(offset - hostBase, bytes) <= program.host_bytes() && offset % alignment == 0,
          "{} takes {} bytes at offset {} of host memory, which is misaligned or outside its {}",
          what, bytes, offset - hostBase, program.host_bytes());
}

ProgramChecker::ProgramChecker(const Checker &checker, uint32_t index)
    : Checker(checker), program(*artifact.programs()->Get(index)) {
  pipelineRank = index;
  uint64_t end = 0;
  for (const Ring *ring : *program.rings()) {
    require(ring->bytes() > 0 && ring->copies() > 0, "a ring has {} slots of {} bytes",
            ring->copies(), ring->bytes());
    require(ring->offset() >= end, "the ring at offset {} does not follow the one before",
            ring->offset());
    verifyInMemory(program, "a ring", ring->offset(), multiply(ring->bytes(), ring->copies()));
    end = ring->offset() + ring->bytes() * ring->copies();
  }
}

uint64_t ProgramChecker::verifyRange(std::string_view what, uint64_t offset, uint64_t bytes,
                                     uint64_t alignment) const {
  verifyInArena(program, what, offset, bytes, alignment);
  return verifyAnyRange(what, offset, bytes, alignment);
}

uint64_t ProgramChecker::verifyAnyRange(std::string_view what, uint64_t offset, uint64_t bytes,
                                        uint64_t alignment) const {
  verifyInMemory(program, what, offset, bytes, alignment);
  std::span rings(reinterpret_cast<const Ring *>(program.rings()->Data()), program.rings()->size());
  auto ring = std::ranges::partition_point(rings, [&](const Ring &earlier) {
    return earlier.offset() + earlier.bytes() * earlier.copies() <= offset;
  });
  if (ring == rings.end() || offset + bytes <= ring->offset())
    return 1;
  require(offset >= ring->offset() && offset + bytes <= ring->offset() + ring->bytes(),
          "{} takes {} bytes at offset {}, in the ring at {} but not within its first slot", what,
          bytes, offset, ring->offset());
  require(ring->copies() == 1 || ring->bytes() % alignment == 0,
          "{} lies in slots of {} bytes, which is not a multiple of {}", what, ring->bytes(),
          alignment);
  return ring->copies();
}

uint64_t ProgramChecker::verifyMembership(uint32_t index) const {
  requireIndex("it uses channel", index, artifact.channels()->size());
  const Channel &channel = *artifact.channels()->Get(index);
  const auto &ranks = *channel.pipeline_ranks();
  require(ranks.size() == 0 || std::count(ranks.begin(), ranks.end(), pipelineRank) > 0,
          "it is no member of channel {}", index);
  return std::max<uint64_t>(ranks.size(), 1) * MeshPoint(artifact, 0).countOver(*channel.axes());
}

} // namespace lfc::runtime::verify
