#include "test/ptx/Races.h"

#include "test/ptx/Fault.h"

#include <algorithm>

namespace lfc::ptx {

void Clock::join(const Clock &other) {
  for (int agent = 0; agent < agentCount; ++agent) {
    seen[agent] = std::max(seen[agent], other.seen[agent]);
    fenced[agent] = std::max(fenced[agent], other.fenced[agent]);
  }
}

Event Races::eventAt(int agent, uint32_t time) {
  events.push_back({agent, time});
  return events.size() - 1;
}

void Races::check(const Access &earlier, const Access &later, const Clock &clock,
                  uint32_t address) const {
  auto [agent, time] = events[earlier.event];
  if (!hasSeen(clock, earlier.event)) {
    bool isByWarp = agent < firstWarpgroupAgent && time != UINT32_MAX;
    throw Fault("a race at shared address {}: no {} orders this {} after the {} at line {}",
                address, isByWarp ? fmt::format("barrier with warp {}", agent) : "wait",
                later.isWrite ? "write" : "read", earlier.isWrite ? "write" : "read", earlier.line);
  }
  if (later.usesAsyncProxy && earlier.isWrite && !earlier.usesAsyncProxy &&
      clock.fenced[agent] < time)
    throw Fault("no fence.proxy.async follows the write of shared address {} at line {}", address,
                earlier.line);
}

void Races::record(const Access &access, const Clock &clock, uint32_t address, uint32_t size) {
  Chunk &chunk = chunks[address / 16];
  auto bytes = static_cast<uint16_t>(((1U << size) - 1) << address % 16);
  for (Record &write : chunk.writes) {
    if (!(write.bytes & bytes))
      continue;
    check(write.access, access, clock, address);
    if (access.isWrite)
      write.bytes &= ~bytes;
  }
  // What comes after this access also comes after those that it has seen, so they are forgotten.
  for (Record &read : chunk.reads) {
    if (!(read.bytes & bytes))
      continue;
    if (access.isWrite)
      check(read.access, access, clock, address);
    if (hasSeen(clock, read.access.event))
      read.bytes &= ~bytes;
  }

  std::vector<Record> &records = access.isWrite ? chunk.writes : chunk.reads;
  std::erase_if(records, [](const Record &record) { return record.bytes == 0; });
  auto same = std::ranges::find(records, access.event,
                                [](const Record &record) { return record.access.event; });
  if (same == records.end())
    records.push_back({access, bytes});
  else
    same->bytes |= bytes;
}

} // namespace lfc::ptx
