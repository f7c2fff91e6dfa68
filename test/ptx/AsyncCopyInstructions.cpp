// cp.async, and TMA's copies of a tensor's box.

#include "test/ptx/Block.h"
#include "test/ptx/Decoder.h"
#include "test/ptx/TensorMap.h"

#include <algorithm>
#include <cstring>

namespace lfc::ptx {
namespace {

using GroupsOfWarp = std::array<WorkGroups, 32> Warp::*;

Event openEvent(Block &block, WorkGroups &groups) {
  std::optional<Event> &event = groups.back().event;
  if (!event)
    event = block.races.pendingEvent();
  return *event;
}

void addWork(Block &block, WorkGroups &groups, Work work) {
  if (block.isLate())
    groups.back().work.push_back(std::move(work));
  else
    work();
}

void addTransfer(Block &block, Mbarrier &mbarrier, Work work) {
  if (block.isLate())
    mbarrier.transfers.push_back(std::move(work));
  else
    work();
}

template <GroupsOfWarp Groups>
bool commitCopies(const Instruction &, Warp &warp, Lanes lanes) {
  forEachLane(lanes, [&](int lane) { (warp.*Groups)[lane].emplace_back(); });
  return true;
}

template <GroupsOfWarp Groups>
bool awaitCopies(const Instruction &in, Warp &warp, Lanes lanes) {
  forEachLane(lanes, [&](int lane) {
    WorkGroups &groups = (warp.*Groups)[lane];
    for (; groups.size() - 1 > warp.operand(in, 0)[lane]; groups.erase(groups.begin())) {
      groups.front().finish();
      if (groups.front().event)
        warp.block.races.complete(*groups.front().event, warp.index, warp.now());
    }
  });
  return true;
}

bool awaitAllCopies(const Instruction &in, Warp &warp, Lanes lanes) {
  return commitCopies<&Warp::copies>(in, warp, lanes) &&
         awaitCopies<&Warp::copies>(in, warp, lanes);
}

/// A fourth operand says how many bytes are read. The rest are zeros.
bool copyAsync(const Instruction &in, Warp &warp, Lanes lanes) {
  Block &block = warp.block;
  std::array<uint32_t, 32> addresses;
  uint32_t size = warp.operand(in, 2)[0];
  forEachLane(lanes, [&](int lane) {
    uint32_t to = addresses[lane] = warp.sharedAddress(in.operands[0], Space::Shared, lane);
    uint64_t from = warp.locate(in.operands[1], Space::Global, lane).address;
    uint32_t read = in.operands.size() > 3 ? warp.operand(in, 3)[lane] : size;
    if (read > size || size > 16 || size < 4)
      throw Fault("it reads {} bytes for a copy of {}", read, size);
    if (to % size != 0 || (read && from % size != 0))
      throw Fault("a copy of {} bytes from {:#x} to {:#x} is misaligned", size, from, to);
    std::array<std::byte, 16> data{};
    if (read)
      std::memcpy(data.data(), block.globalBytes(from, read), read);
    std::byte *target = block.sharedBytes(to, size);
    block.races.record({openEvent(block, warp.copies[lane]), in.line, /*isWrite=*/true}, warp.clock,
                       to, size);
    addWork(block, warp.copies[lane], [=] { std::memcpy(target, data.data(), size); });
  });
  block.countBankConflicts(in, addresses, lanes, size);
  return true;
}

/// cp.async.mbarrier.arrive hands a thread's copies over to an mbarrier. Without `.noinc`, which is
/// variant 1, it makes up for its arrival beforehand.
bool arriveAfterCopies(const Instruction &in, Warp &warp, Lanes lanes) {
  Block &block = warp.block;
  forEachLane(lanes, [&](int lane) {
    Mbarrier &mbarrier = block.mbarrier(in, 0, warp, lane);
    mbarrier.pending += 1 - in.variant;
    WorkGroups groups = std::exchange(warp.copies[lane], WorkGroups(warp.copies[lane].size()));
    addTransfer(block, mbarrier, [&block, &mbarrier, groups]() mutable {
      for (WorkGroup &group : groups) {
        group.finish();
        if (group.event)
          block.races.complete(*group.event, mbarrier.agent, mbarrier.time);
      }
      mbarrier.update(1, 0);
    });
  });
  return true;
}

/// 16 bytes of a box in shared memory, of which the first `size` are inside the tensor.
struct BoxChunk {
  std::byte *shared, *global;
  size_t size;
};

TensorMap readTensorMap(const Instruction &in, Warp &warp, const Operand &tensor, int lane) {
  auto [space, address] = warp.locate(tensor, Space::Generic, lane);
  TensorMap map;
  std::memcpy(&map, warp.access(in, {space, address}, lane, 64, /*isWrite=*/false), 64);
  std::memcpy(reinterpret_cast<std::byte *>(&map) + 64,
              warp.access(in, {space, address + 64}, lane, 64, /*isWrite=*/false), sizeof map - 64);
  if (map.mark != TensorMap::encodedMark)
    throw Fault("there is no tensor map at {:#x}", address);
  if (map.rank != in.variant || map.rank != tensor.slots.size() - 1)
    throw Fault("the tensor map has {} dimensions", map.rank);
  if (map.swizzleBytes > 16 && map.box[0] * map.strides[0] != map.swizzleBytes)
    throw Fault("a box whose rows are shorter than its swizzle is not modelled");
  return map;
}

/// The box lies densely in shared memory, innermost dimension first, and is then swizzled.
std::vector<BoxChunk> accessBox(const Instruction &in, Warp &warp, int lane, const Access &access) {
  Block &block = warp.block;
  const Operand &tensor = in.operands.at(access.isWrite ? 1 : 0);
  TensorMap map = readTensorMap(in, warp, tensor, lane);
  uint32_t start = warp.sharedAddress(in.operands.at(access.isWrite ? 0 : 1), Space::Shared, lane);
  std::array<int64_t, 5> origin{};
  uint32_t elements = 1, elementBytes = map.strides[0];
  for (int axis = 0; axis < map.rank; ++axis) {
    origin[axis] = static_cast<int32_t>(warp.registers[tensor.slots[1 + axis]][lane]);
    elements *= map.box[axis];
  }
  if (start % 128 != 0 || origin[0] * elementBytes % 16 != 0)
    throw Fault("a box at shared address {} from column {} is misaligned", start, origin[0]);

  std::vector<BoxChunk> chunks;
  for (uint32_t element = 0; element < elements; element += 16 / elementBytes) {
    uint64_t address = map.address, size = 16;
    for (uint32_t axis = 0, rest = element; axis < map.rank; rest /= map.box[axis++]) {
      uint64_t index = origin[axis] + rest % map.box[axis];
      address += index * map.strides[axis];
      if (index >= map.sizes[axis])
        size = 0;
      else if (axis == 0)
        size = std::min(size, (map.sizes[0] - index) * elementBytes);
    }
    uint32_t at = swizzled(start + element * elementBytes, map.swizzleBytes);
    chunks.push_back(
        {block.sharedBytes(at, 16), size ? block.globalBytes(address, size) : nullptr, size});
    block.races.record(access, warp.clock, at, 16);
  }
  block.transfers.push_back(access);
  return chunks;
}

/// What is outside the tensor arrives as zeros, and counts among the mbarrier's bytes.
bool loadBox(const Instruction &in, Warp &warp, Lanes lanes) {
  Block &block = warp.block;
  forEachLane(lanes, [&](int lane) {
    Mbarrier &mbarrier = block.mbarrier(in, 2, warp, lane);
    Event event = block.races.pendingEvent();
    auto chunks = accessBox(in, warp, lane, {event, in.line, /*isWrite=*/true, true});
    addTransfer(block, mbarrier, [&block, &mbarrier, event, chunks = std::move(chunks)] {
      for (const BoxChunk &chunk : chunks)
        std::fill(std::copy_n(chunk.global, chunk.size, chunk.shared), chunk.shared + 16,
                  std::byte{0});
      block.races.complete(event, mbarrier.agent, mbarrier.time);
      mbarrier.update(0, -16 * std::ssize(chunks));
    });
  });
  return true;
}

bool storeBox(const Instruction &in, Warp &warp, Lanes lanes) {
  forEachLane(lanes, [&](int lane) {
    Event event = openEvent(warp.block, warp.tmaStores[lane]);
    auto chunks = accessBox(in, warp, lane, {event, in.line, /*isWrite=*/false, true});
    addWork(warp.block, warp.tmaStores[lane], [chunks = std::move(chunks)] {
      for (const BoxChunk &chunk : chunks)
        std::copy_n(chunk.shared, chunk.size, chunk.global);
    });
  });
  return true;
}

Handler decodeBulkCopy(Opcode &opcode, Instruction &in) {
  if (opcode.take("commit_group"))
    return commitCopies<&Warp::tmaStores>;
  if (opcode.take("wait_group")) {
    opcode.take("read");
    return awaitCopies<&Warp::tmaStores>;
  }
  in.variant = 1 + opcode.takeOneOf({"1d", "2d", "3d", "4d", "5d"});
  opcode.ignore({"tile", "L2::cache_hint"});
  if (!opcode.take("tensor") || !opcode.take("global") || in.space != Space::Shared)
    return nullptr;
  return opcode.take("mbarrier::complete_tx::bytes") ? loadBox
         : opcode.take("bulk_group")                 ? storeBox
                                                     : nullptr;
}

} // namespace

Handler decodeAsyncCopy(Opcode &opcode, Instruction &in) {
  if (opcode.name != "cp" || !opcode.take("async"))
    return nullptr;
  in.hasResult = false;
  in.space = opcode.takeSpace();
  if (opcode.take("bulk"))
    return decodeBulkCopy(opcode, in);
  if (opcode.take("commit_group"))
    return commitCopies<&Warp::copies>;
  if (opcode.take("wait_group"))
    return awaitCopies<&Warp::copies>;
  if (opcode.take("wait_all"))
    return awaitAllCopies;
  if (opcode.take("mbarrier") && opcode.take("arrive")) {
    in.variant = opcode.take("noinc");
    return arriveAfterCopies;
  }
  opcode.ignore({"L2::64B", "L2::128B", "L2::256B"});
  bool isCopy = opcode.takeOneOf({"ca", "cg"}) >= 0 && opcode.take("global");
  return isCopy && in.operands.size() >= 3 ? copyAsync : nullptr;
}

} // namespace lfc::ptx
