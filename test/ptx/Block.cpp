#include "test/ptx/Block.h"

#include <algorithm>

namespace lfc::ptx {
namespace {

constexpr std::byte poison{0xff};

void checkAlignment(uint64_t address, size_t size) {
  if (address % size != 0)
    throw Fault("address {:#x} is misaligned for {} bytes", address, size);
}

std::byte *within(std::span<std::byte> memory, uint64_t first, uint64_t address, size_t size,
                  const char *space) {
  if (address < first || address > memory.size() || size > memory.size() - address)
    throw Fault("{} bytes at {} address {} are out of bounds, which are {} and {}", size, space,
                address, first, memory.size());
  return &memory[address];
}

} // namespace

void WorkGroup::finish() {
  for (const Work &piece : std::exchange(work, {}))
    piece();
}

Warp::Warp(Block &block, int index) : block(block), index(index) {
  const Kernel &kernel = block.grid.kernel;
  const Launch &launch = block.grid.launch;
  int64_t firstThread = int64_t{32} * index;
  alive = allLanes >> (32 - std::min<int64_t>(32, launch.threads - firstThread));
  paths = {{0, alive}};
  local.assign(32 * kernel.localBytes, poison);

  Register unset;
  unset.fill(UINT64_MAX);
  registers.assign(kernel.slots, unset);
  registers[Zero].fill(0);
  registers[ThreadCount].fill(launch.threads);
  registers[BlockId].fill(block.index);
  registers[BlockCount].fill(launch.blocks);
  for (int lane = 0; lane < 32; ++lane) {
    registers[ThreadId][lane] = firstThread + lane;
    registers[LaneId][lane] = lane;
  }
  for (auto [slot, value] : kernel.constants)
    registers[slot].fill(value);

  copies.fill(WorkGroups(1));
  tmaStores.fill(WorkGroups(1));
  wgmmas.writer.resize(kernel.slots);
  wgmmas.reader.resize(kernel.slots);
  tick();
}

Location Warp::locate(const Operand &operand, Space space, int lane) const {
  uint64_t address = registers[operand.slots[0]][lane] + operand.offset;
  if (space == Space::Global)
    return {space, address};
  if (space != Space::Generic)
    return {space, static_cast<uint32_t>(address)};
  for (Space windowed : {Space::Shared, Space::Local, Space::Parameter})
    if (address - windowOf(windowed) <= UINT32_MAX)
      return {windowed, address - windowOf(windowed)};
  return {Space::Global, address};
}

uint32_t Warp::sharedAddress(const Operand &operand, Space space, int lane) const {
  Location location = locate(operand, space, lane);
  if (location.space != Space::Shared)
    throw Fault("address {:#x} is not in shared memory", location.address);
  return location.address;
}

std::byte *Warp::access(const Instruction &in, Location location, int lane, size_t size,
                        bool isWrite) {
  auto [space, address] = location;
  checkAlignment(address, size);
  if (space == Space::Global)
    return block.globalBytes(address, size);
  if (space == Space::Parameter)
    return within(block.grid.parameters, 0, address, size, "parameter");
  if (space == Space::Local) {
    size_t each = local.size() / 32;
    return within(std::span(local).subspan(lane * each, each), 0, address, size, "local");
  }
  std::byte *bytes = block.sharedBytes(address, size);
  block.races.record({event, in.line, isWrite}, clock, address, size);
  return bytes;
}

void Warp::tick() { event = block.races.eventAt(index, ++clock.seen[index]); }

void Mbarrier::update(int64_t arrivals, int64_t moreBytes) {
  pending -= arrivals;
  bytes += moreBytes;
  if (pending < 0)
    throw Fault("an mbarrier gets more than its {} arrivals in one phase", expected);
  if (std::abs(bytes) >= 1 << 20)
    throw Fault("an mbarrier counts {} bytes, and holds less than 2^20", bytes);
  if (pending != 0 || bytes != 0)
    return;
  arrivalsClock.seen[agent] = time++;
  completedClock = arrivalsClock;
  parity ^= 1;
  pending = expected;
}

Block::Block(Grid &grid, int64_t index)
    : grid(grid), index(index),
      shared(grid.kernel.sharedEnd + grid.launch.dynamicSharedBytes, poison), races(shared.size()) {
  for (int warp = 0; warp < (grid.launch.threads + 31) / 32; ++warp)
    warps.emplace_back(*this, warp);
}

std::byte *Block::globalBytes(uint64_t address, size_t size) {
  for (std::span<std::byte> buffer : grid.buffers) {
    uint64_t offset = address - reinterpret_cast<uintptr_t>(buffer.data());
    if (offset < buffer.size() && size <= buffer.size() - offset)
      return &buffer[offset];
  }
  for (size_t i = 0; i < grid.buffers.size(); ++i) {
    auto offset = static_cast<int64_t>(address - std::bit_cast<uintptr_t>(grid.buffers[i].data()));
    if (offset >= -256 && offset < std::ssize(grid.buffers[i]) + 256)
      throw Fault("{} bytes at offset {} are out of bounds of buffer {}, which has {}", size,
                  offset, i, grid.buffers[i].size());
  }
  throw Fault("{} bytes at global address {:#x} are out of bounds", size, address);
}

std::byte *Block::sharedBytes(uint64_t address, size_t size) {
  return within(shared, firstSharedAddress, address, size, "shared");
}

Mbarrier &Block::mbarrier(const Instruction &in, size_t operand, Warp &warp, int lane) {
  uint32_t address = warp.sharedAddress(in.operands.at(operand), in.space, lane);
  // As a read, its use must come after its initialization, and before its memory is reused.
  warp.access(in, {Space::Shared, address}, lane, 8, /*isWrite=*/false);
  auto found = mbarriers.find(address);
  if (found == mbarriers.end() || found->second.expected == 0)
    throw Fault("the mbarrier at shared address {} is not initialized", address);
  return found->second;
}

void Block::releaseIfComplete(Barrier &barrier) {
  int64_t running = std::ranges::count_if(warps, [](const Warp &warp) { return warp.alive != 0; });
  if (barrier.arrived < (barrier.expected ? barrier.expected : 32 * running))
    return;
  for (Warp *warp : barrier.waiting) {
    warp->clock.join(barrier.clock);
    warp->atBarrier = Warp::Released;
  }
  barrier = {};
}

/// There are 32 banks of 4 bytes. Accesses of 8 or 16 bytes are served by halves or quarters of a
/// warp, each in as many passes as its busiest bank has different words.
void Block::countBankConflicts(const Instruction &in, const std::array<uint32_t, 32> &addresses,
                               Lanes lanes, size_t size) {
  uint32_t width = std::max<uint32_t>(size, 4), together = 128 / width;
  int64_t &conflicts = grid.counts.instructions[&in - grid.kernel.code.data()].bankConflicts;
  for (uint32_t first = 0; first < 32; first += together) {
    std::array<std::array<uint32_t, 32>, 32> words;
    std::array<int, 32> passes{};
    forEachLane(lanes & allLanes >> (32 - together) << first, [&](int lane) {
      uint32_t word = addresses[lane] / width, bank = word % together;
      auto end = words[bank].begin() + passes[bank];
      if (std::find(words[bank].begin(), end, word) == end)
        words[bank][passes[bank]++] = word;
    });
    conflicts += std::max(std::ranges::max(passes) - 1, 0);
  }
}

} // namespace lfc::ptx
