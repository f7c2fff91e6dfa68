// The state of a running thread block.

#pragma once

#include "test/ptx/Fault.h"
#include "test/ptx/Launch.h"
#include "test/ptx/Program.h"
#include "test/ptx/Races.h"

#include <deque>
#include <functional>

namespace lfc::ptx {

/// Only as many low bits count as the type that reads it has.
using Register = std::array<uint64_t, 32>;
using Work = std::function<void()>;

struct Grid {
  const Kernel &kernel;
  const Launch &launch;
  std::vector<std::byte> parameters;
  std::vector<std::span<std::byte>> buffers;
  Counts counts;
};

/// Generic addresses of global memory are the host's, and each other space has a window above them.
constexpr uint64_t windowOf(Space space) {
  return space == Space::Global ? 0 : static_cast<uint64_t>(space) << 60;
}

struct Location {
  Space space;
  uint64_t address;
};

/// Asynchronous work that one wait completes.
struct WorkGroup {
  void finish();

  std::optional<Event> event;
  std::vector<Work> work;
};

/// One thread's groups of cp.async or of TMA stores. The last is not yet committed.
using WorkGroups = std::vector<WorkGroup>;

/// A warp's share of its warpgroup's wgmmas. Groups are numbered from 1.
struct Wgmmas {
  uint32_t committed = 0, awaited = 0;
  bool isFenced = false;
  bool hasOpenGroup = false;
  Event openEvent = 0;
  std::deque<std::pair<uint32_t, Work>> queue;
  /// For each slot, the last group that writes it, and that reads it.
  std::vector<uint32_t> writer, reader;
};

/// The lanes that are at one instruction.
struct Path {
  size_t at;
  Lanes lanes;
  bool isWaiting = false;
};

struct Block;

struct Warp {
  Warp(Block &block, int index);

  Register &operand(const Instruction &in, size_t i) { return registers[in.slot(i)]; }
  bool isTrue(const Operand &predicate, int lane) const {
    return (registers[predicate.slots[0]][lane] & 1) != predicate.isNegated;
  }
  Location locate(const Operand &operand, Space space, int lane) const;
  uint32_t sharedAddress(const Operand &operand, Space space, int lane) const;
  /// Checks a load or a store of `size` bytes, aligned to as many, and returns its memory.
  std::byte *access(const Instruction &in, Location location, int lane, size_t size, bool isWrite);
  /// What the warp does from now on does not come before what it has released so far.
  void tick();
  uint32_t now() const { return clock.seen[index]; }

  Block &block;
  int index;
  Lanes alive, carries = 0;
  std::vector<Path> paths;
  std::vector<Register> registers;
  std::vector<std::byte> local;

  Clock clock;
  Event event = 0;
  enum { Outside, Waiting, Released } atBarrier = Outside;
  bool givesWay = false;
  std::array<WorkGroups, 32> copies, tmaStores;
  Wgmmas wgmmas;
};

/// One of the 16 that bar.sync names.
struct Barrier {
  /// 0 expects every warp that has not exited.
  int64_t expected = 0, arrived = 0;
  std::vector<Warp *> waiting;
  Clock clock;
};

struct Mbarrier {
  /// Takes arrivals, and bytes that are expected (if positive) or have landed.
  void update(int64_t arrivals, int64_t moreBytes);

  int agent = 0;
  /// `expected` is 0 unless it is initialized.
  int64_t expected = 0, pending = 0, bytes = 0;
  uint32_t parity = 0;
  /// That of the current phase. It goes on through initializations.
  uint32_t time = 1;
  Clock arrivalsClock, completedClock;
  std::deque<Work> transfers;
};

struct Block {
  Block(Grid &grid, int64_t index);

  bool isLate() const { return grid.launch.order == Order::Late; }
  std::byte *globalBytes(uint64_t address, size_t size);
  std::byte *sharedBytes(uint64_t address, size_t size);
  /// The initialized mbarrier that an operand names.
  Mbarrier &mbarrier(const Instruction &in, size_t operand, Warp &warp, int lane);
  void releaseIfComplete(Barrier &barrier);
  /// For an instruction in which `lanes` each touch `size` bytes of shared memory.
  void countBankConflicts(const Instruction &in, const std::array<uint32_t, 32> &addresses,
                          Lanes lanes, size_t size);

  Grid &grid;
  int64_t index;
  std::vector<std::byte> shared;
  Races races;
  std::deque<Warp> warps;
  std::array<Barrier, 16> barriers;
  std::map<uint32_t, Mbarrier> mbarriers;
  /// All of TMA's, which somebody must wait for before the block gives up its shared memory.
  std::vector<Access> transfers;
};

} // namespace lfc::ptx
