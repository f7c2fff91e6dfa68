// Loads, stores and atomics, and the loads and stores of 8 x 8 matrices.

#include "test/ptx/Block.h"
#include "test/ptx/Decoder.h"

#include <algorithm>
#include <cstring>

namespace lfc::ptx {
namespace {

/// Gives `body` each lane's `size` bytes, and counts the bank conflicts of those that are shared.
template <typename Body>
void accessLanes(const Instruction &in, Warp &warp, Lanes lanes, size_t size, bool isWrite,
                 Body body) {
  const Operand &address = in.operands.at(in.operands.at(0).isAddress ? 0 : 1);
  std::array<uint32_t, 32> addresses;
  Lanes inShared = 0;
  forEachLane(lanes, [&](int lane) {
    Location location = warp.locate(address, in.space, lane);
    addresses[lane] = location.address;
    inShared |= Lanes{location.space == Space::Shared} << lane;
    body(lane, warp.access(in, location, lane, size, isWrite));
  });
  if (inShared)
    warp.block.countBankConflicts(in, addresses, inShared, size);
}

uint64_t readValue(Type type, const std::byte *bytes) {
  uint64_t value = 0;
  std::memcpy(&value, bytes, type.bytes());
  return type.extend(value);
}

bool loadValues(const Instruction &in, Warp &warp, Lanes lanes) {
  const std::vector<int> &slots = in.operands.at(0).slots;
  size_t each = in.type.bytes();
  accessLanes(in, warp, lanes, each * slots.size(), false, [&](int lane, const std::byte *bytes) {
    for (size_t i = 0; i < slots.size(); ++i)
      warp.registers[slots[i]][lane] = readValue(in.type, bytes + i * each);
  });
  return true;
}

bool storeValues(const Instruction &in, Warp &warp, Lanes lanes) {
  const std::vector<int> &slots = in.operands.at(1).slots;
  size_t each = in.type.bytes();
  accessLanes(in, warp, lanes, each * slots.size(), true, [&](int lane, std::byte *bytes) {
    for (size_t i = 0; i < slots.size(); ++i)
      std::memcpy(bytes + i * each, &warp.registers[slots[i]][lane], each);
  });
  return true;
}

enum AtomicForm : uint8_t { AtomicAdd, AtomicMin, AtomicMax, AtomicExchange, AtomicCompareAndSwap };

uint64_t combineAtomically(const Instruction &in, uint64_t old, uint64_t b, uint64_t c) {
  Type type = in.type;
  if (type.isFloat()) {
    uint64_t sum = 0;
    for (int i = 0; i < type.count; ++i)
      sum |= encodeFloat(type, decodeFloat(type, old, i) + decodeFloat(type, b, i))
             << i * type.bits;
    return sum;
  }
  bool isLess =
      type.kind == Type::Signed ? static_cast<int64_t>(b) < static_cast<int64_t>(old) : b < old;
  return in.variant == AtomicAdd               ? old + b
         : in.variant == AtomicExchange        ? b
         : in.variant == AtomicCompareAndSwap  ? (old == b ? c : old)
         : isLess == (in.variant == AtomicMin) ? b
                                               : old;
}

/// `atom`, and `red`, which has no result. Atomics do not race with one another, so they are
/// recorded as reads.
bool updateAtomically(const Instruction &in, Warp &warp, Lanes lanes) {
  size_t first = in.hasResult ? 2 : 1, each = in.type.bytes();
  const std::vector<int> &slots = in.operands.at(first).slots;
  accessLanes(in, warp, lanes, each * slots.size(), false, [&](int lane, std::byte *bytes) {
    for (size_t i = 0; i < slots.size(); ++i) {
      uint64_t old = readValue(in.type, bytes + i * each);
      uint64_t value = combineAtomically(in, old, in.type.extend(warp.registers[slots[i]][lane]),
                                         warp.operand(in, first + 1)[lane]);
      std::memcpy(bytes + i * each, &value, each);
      if (in.hasResult)
        warp.registers[in.operands[0].slots.at(i)][lane] = old;
    }
  });
  return true;
}

/// Lanes 8 i to 8 i + 7 have the addresses of matrix i's rows. Lane l holds the elements 2 (l % 4)
/// and the next of row l / 4, or with `.trans` of that column.
template <bool IsStore>
bool moveMatrices(const Instruction &in, Warp &warp, Lanes) {
  const std::vector<int> &slots = in.operands.at(IsStore ? 1 : 0).slots;
  std::array<std::byte *, 32> rows{};
  accessLanes(in, warp, allLanes >> (32 - 8 * slots.size()), 16, IsStore,
              [&](int lane, std::byte *bytes) { rows[lane] = bytes; });
  for (size_t matrix = 0; matrix < slots.size(); ++matrix)
    for (size_t lane = 0; lane < 32; ++lane)
      for (size_t half = 0; half < 2; ++half) {
        size_t row = lane / 4, column = 2 * (lane % 4) + half;
        if (in.has(Instruction::Transposes))
          std::swap(row, column);
        std::byte *stored = rows[8 * matrix + row] + 2 * column;
        auto *held = reinterpret_cast<std::byte *>(&warp.registers[slots[matrix]][lane]) + 2 * half;
        std::memcpy(IsStore ? stored : held, IsStore ? held : stored, 2);
      }
  return true;
}

} // namespace

Handler decodeMemory(Opcode &opcode, Instruction &in) {
  in.space = opcode.takeSpace();
  if (opcode.name == "prefetch") {
    opcode.ignore({"L1", "L2", "tensormap"});
    return [](const Instruction &, Warp &, Lanes) { return true; };
  }
  if (opcode.name == "ldmatrix" || opcode.name == "stmatrix") {
    in.flags |= opcode.take("trans") ? Instruction::Transposes : 0;
    if (!opcode.take("sync") || !opcode.take("m8n8") || opcode.takeOneOf({"x1", "x2", "x4"}) < 0)
      return nullptr;
    return opcode.name == "ldmatrix" ? moveMatrices<false> : moveMatrices<true>;
  }

  // Every access takes effect at once, in all scopes.
  opcode.ignore({"v2", "v4", "v8", "weak", "volatile", "relaxed", "acquire", "release", "acq_rel",
                 "cta", "gpu", "sys"});
  opcode.ignore({"nc", "ca", "cg", "cs", "wb", "wt", "L1::evict_first", "L1::evict_last",
                 "L1::no_allocate", "L2::128B", "L2::256B"});
  if (opcode.name == "ld")
    return loadValues;
  if (opcode.name == "st")
    return storeValues;
  if (opcode.name != "atom" && opcode.name != "red")
    return nullptr;
  opcode.take("noftz");
  in.hasResult = opcode.name == "atom";
  in.variant = opcode.takeOneOf({"add", "min", "max", "exch", "cas"});
  return in.variant == AtomicAdd || (in.variant > 0 && !in.type.isFloat()) ? updateAtomically
                                                                           : nullptr;
}

} // namespace lfc::ptx
