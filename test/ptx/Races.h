// Finds races on shared memory with vector clocks, whichever way the warps happened to run.
//
// An agent is a warp, a warpgroup's tensor cores or an mbarrier. Each access belongs to an event: a
// time of one agent. That of an asynchronous copy gets its agent and time only when the copy is
// known to be complete, and until then it is ordered before nothing. Barriers and waits pass on
// what a warp has seen. Two accesses to a byte, one of them a write, race unless the later has seen
// the earlier's event.

#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace lfc::ptx {

constexpr int firstWarpgroupAgent = 32, firstMbarrierAgent = 40, agentCount = 128;

struct Clock {
  void join(const Clock &other);

  /// The latest time of each agent that comes before now.
  std::array<uint32_t, agentCount> seen{};
  /// The same, with a fence.proxy.async on the way. It may be the writer's or the reader's.
  std::array<uint32_t, agentCount> fenced{};
};

using Event = uint32_t;

struct Access {
  Event event;
  int line;
  bool isWrite;
  /// TMA and wgmma use the async proxy. cp.async does not.
  bool usesAsyncProxy = false;
};

class Races {
public:
  explicit Races(size_t sharedBytes) : chunks((sharedBytes + 15) / 16) {}

  Event pendingEvent() { return eventAt(0, UINT32_MAX); }
  Event eventAt(int agent, uint32_t time);
  void complete(Event event, int agent, uint32_t time) { events[event] = {agent, time}; }
  bool hasSeen(const Clock &clock, Event event) const {
    return clock.seen[events[event].agent] >= events[event].time;
  }

  /// Records an access within one 16-byte chunk, and throws if it races.
  void record(const Access &access, const Clock &clock, uint32_t address, uint32_t size);

private:
  struct Time {
    int agent;
    uint32_t time;
  };
  struct Record {
    Access access;
    uint16_t bytes;
  };
  struct Chunk {
    std::vector<Record> writes, reads;
  };

  void check(const Access &earlier, const Access &later, const Clock &clock,
             uint32_t address) const;

  std::vector<Time> events;
  std::vector<Chunk> chunks;
};

} // namespace lfc::ptx
