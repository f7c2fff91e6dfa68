// mma.sync and wgmma, from bf16, f16 or e4m3 into f32. Both take 32 bytes along k.
//
// The layouts are those of the ISA's sections on matrix fragments and on the canonical layouts in
// shared memory. In them a lane is thread `lane % 4` of group `lane / 4`.

#include "test/ptx/Block.h"
#include "test/ptx/Decoder.h"
#include "test/ptx/TensorMap.h"

#include <algorithm>
#include <cstring>

namespace lfc::ptx {
namespace {

/// Rows of A or columns of B, with their elements along k.
using MmaOperand = std::vector<std::array<float, 32>>;

/// A register holds 4 bytes along k of its group's row: those after 4 `thread`. A's four registers
/// go down by 8 rows and then on by 16 bytes. B's two go on by 16 bytes.
MmaOperand readFragment(const Warp &warp, const Operand &fragment, Type type) {
  size_t rowBlocks = fragment.slots.size() / 2, packed = 32 / type.bits;
  MmaOperand matrix(8 * rowBlocks);
  for (size_t i = 0; i < fragment.slots.size(); ++i)
    for (size_t lane = 0; lane < 32; ++lane)
      for (size_t element = 0; element < packed; ++element)
        matrix[lane / 4 + 8 * (i % rowBlocks)]
              [(4 * (i / rowBlocks) + lane % 4) * packed + element] =
                  static_cast<float>(decodeFloat(type, warp.registers[fragment.slots[i]][lane],
                                                 static_cast<int>(element)));
  return matrix;
}

/// Each four registers are 8 columns: two neighbours in the group's row, and two 8 rows below.
void multiplyFragments(Warp &warp, Type type, const MmaOperand &a, const MmaOperand &b, float sign,
                       const Operand *addend, const Operand &result) {
  size_t depth = 256 / type.bits;
  std::vector<Register> sums(result.slots.size());
  for (size_t i = 0; i < sums.size(); ++i)
    for (size_t lane = 0; lane < 32; ++lane) {
      const auto &row = a[lane / 4 + 8 * (i / 2 % 2)];
      const auto &column = b[8 * (i / 4) + 2 * (lane % 4) + i % 2];
      std::array<float, 4> parts{};
      for (size_t k = 0; k < depth; k += 4)
        for (size_t j = 0; j < 4; ++j)
          parts[j] += row[k + j] * column[k + j];
      float sum = sign * ((parts[0] + parts[1]) + (parts[2] + parts[3]));
      sums[i][lane] = bitsOf(addend ? sum + asFloat(warp.registers[addend->slots[i]][lane]) : sum);
    }
  for (size_t i = 0; i < sums.size(); ++i)
    warp.registers[result.slots[i]] = sums[i];
}

bool multiplyInWarp(const Instruction &in, Warp &warp, Lanes lanes) {
  if (lanes != allLanes)
    throw Fault("some lanes have exited");
  multiplyFragments(warp, in.sourceType, readFragment(warp, in.operands[1], in.sourceType),
                    readFragment(warp, in.operands[2], in.sourceType), 1, &in.operands[3],
                    in.operands[0]);
  return true;
}

/// 16 bytes of an operand in shared memory, and the place of their first element.
struct OperandChunk {
  const std::byte *bytes;
  uint32_t row, k;
};

struct SharedOperand {
  MmaOperand read(Type type) const {
    MmaOperand matrix(chunks.size() / 2);
    for (const OperandChunk &chunk : chunks)
      for (size_t i = 0; i < 128U / type.bits; ++i) {
        uint16_t bits = 0;
        if (type.bits == 16)
          std::memcpy(&bits, chunk.bytes + 2 * i, 2);
        else
          bits = static_cast<uint16_t>(chunk.bytes[i]);
        (isTransposed ? matrix[chunk.row + i][chunk.k] : matrix[chunk.row][chunk.k + i]) =
            type.kind == Type::Bf16 ? asFloat(uint64_t{bits} << 16)
                                    : static_cast<float>(decodeFloat(type, bits));
      }
    return matrix;
  }

  std::vector<OperandChunk> chunks;
  /// Whether a chunk runs along m or n, and not along k.
  bool isTransposed = false;
};

uint64_t uniformOperand(const Instruction &in, Warp &warp, size_t operand, uint64_t mask) {
  const Register &values = warp.operand(in, operand);
  if (std::ranges::any_of(values, [&](uint64_t value) { return (value ^ values[0]) & mask; }))
    throw Fault("the lanes disagree on operand {}", operand);
  return values[0] & mask;
}

/// Finds and records the reads of `rows` rows, from `first` on, of what a descriptor describes.
SharedOperand accessDescribed(const Instruction &in, Warp &warp, size_t operand, uint32_t first,
                              uint32_t rows, bool isTransposed) {
  uint64_t descriptor = uniformOperand(in, warp, operand, UINT64_MAX);
  auto field = [&](int bit) { return static_cast<uint32_t>(descriptor >> bit & 0x3fff) << 4; };
  uint32_t start = field(0), leading = field(16), stride = field(32);
  uint32_t width = std::array<uint32_t, 4>{16, 128, 64, 32}[descriptor >> 62];
  if (descriptor >> 49 & 7)
    throw Fault("a descriptor's base offset is not modelled");
  bool isSwizzled = width > 16;

  SharedOperand found{.isTransposed = isTransposed};
  auto add = [&](uint32_t row, uint32_t k, uint32_t offset) {
    uint32_t address = swizzled(start + offset, width);
    found.chunks.push_back({warp.block.sharedBytes(address, 16), row - first, k});
    warp.block.races.record({warp.wgmmas.openEvent, in.line, /*isWrite=*/false, true}, warp.clock,
                            address, 16);
  };
  if (isTransposed) {
    uint32_t alongRows = isSwizzled ? leading : stride, alongK = isSwizzled ? stride : leading;
    for (uint32_t row = first; row < first + rows; row += 8)
      for (uint32_t k = 0; k < 16; ++k)
        add(row, k, 2 * row % width + 2 * row / width * alongRows + k % 8 * width + k / 8 * alongK);
  } else {
    for (uint32_t row = first; row < first + rows; ++row)
      for (uint32_t half = 0; half < 2; ++half)
        add(row, half * 128 / in.sourceType.bits,
            row % 8 * width + row / 8 * stride + half * (isSwizzled ? 16 : leading));
  }
  return found;
}

int warpgroupAgent(const Warp &warp) { return firstWarpgroupAgent + warp.index / 4; }

/// The operands are d, a, b, scale-d, the signs of a and b, and for 16-bit types whether a (if it
/// is in shared memory) and b are transposed. Warp w of a warpgroup has the rows from 16 w.
bool multiplyInWarpgroup(const Instruction &in, Warp &warp, Lanes lanes) {
  Wgmmas &wgmmas = warp.wgmmas;
  if (lanes != allLanes || (warp.index | 3) >= std::ssize(warp.block.warps))
    throw Fault("the warpgroup is not whole");
  if (!wgmmas.isFenced)
    throw Fault("no wgmma.fence comes before it");
  uint32_t group = wgmmas.committed + 1;
  if (!std::exchange(wgmmas.hasOpenGroup, true))
    wgmmas.openEvent = warp.block.races.eventAt(warpgroupAgent(warp), group);

  const Operand &result = in.operands[0], &left = in.operands[1];
  auto isSet = [&](size_t operand) { return uniformOperand(in, warp, operand, 1) != 0; };
  SharedOperand a;
  if (left.isVector)
    for (int slot : left.slots)
      wgmmas.reader[slot] = group;
  else
    a = accessDescribed(in, warp, 1, warp.index % 4 * 16, 16, isSet(6));
  SharedOperand b = accessDescribed(in, warp, 2, 0, in.variant, isSet(left.isVector ? 6 : 7));
  for (int slot : result.slots)
    wgmmas.writer[slot] = group;

  float sign = warp.operand(in, 4)[0] == warp.operand(in, 5)[0] ? 1 : -1;
  const Operand *addend = isSet(3) ? &result : nullptr;
  Work work = [&warp, &result, &left, type = in.sourceType, a = std::move(a), b = std::move(b),
               sign, addend] {
    multiplyFragments(warp, type, left.isVector ? readFragment(warp, left, type) : a.read(type),
                      b.read(type), sign, addend, result);
  };
  if (warp.block.isLate())
    wgmmas.queue.emplace_back(group, std::move(work));
  else
    work();
  return true;
}

bool fenceWgmmas(const Instruction &, Warp &warp, Lanes) {
  warp.wgmmas.isFenced = true;
  return true;
}

bool commitWgmmas(const Instruction &, Warp &warp, Lanes) {
  ++warp.wgmmas.committed;
  warp.wgmmas.hasOpenGroup = false;
  return true;
}

/// A wgmma is one operation of four warps. Each waits for all of it, which is why one thread may
/// release a stage for its warpgroup. The wait orders nothing else among them.
bool awaitWgmmas(const Instruction &in, Warp &warp, Lanes) {
  uint64_t spared = warp.operand(in, 0)[0];
  if (warp.wgmmas.committed <= warp.wgmmas.awaited + spared)
    return true;
  uint32_t last = warp.wgmmas.committed - spared;
  auto partner = [&](int i) -> Wgmmas & { return warp.block.warps.at(warp.index ^ i).wgmmas; };
  for (int i = 0; i < 4; ++i)
    if (partner(i).committed < last)
      return false;
  for (int i = 0; i < 4; ++i)
    for (auto &queue = partner(i).queue; !queue.empty() && queue.front().first <= last;
         queue.pop_front())
      queue.front().second();
  warp.wgmmas.awaited = last;
  uint32_t &seen = warp.clock.seen[warpgroupAgent(warp)];
  seen = std::max(seen, last);
  return true;
}

} // namespace

Handler decodeTensorCore(Opcode &opcode, Instruction &in) {
  bool isWgmma = opcode.name == "wgmma";
  if ((!isWgmma && opcode.name != "mma") || !opcode.take("sync"))
    return nullptr;
  if (isWgmma && !opcode.take("mma_async")) {
    in.hasResult = false;
    return opcode.take("fence")          ? fenceWgmmas
           : opcode.take("commit_group") ? commitWgmmas
           : opcode.take("wait_group")   ? awaitWgmmas
                                         : nullptr;
  }

  if (opcode.types.size() < 3 || in.operands.size() < 4)
    return nullptr;
  Type type = in.sourceType = opcode.types[1];
  if (in.type != f32Type || type != opcode.types[2] || !type.isFloat() || type.bits > 16)
    return nullptr;
  auto registers = [&](size_t operand) { return in.operands[operand].slots.size(); };
  in.variant = 2 * static_cast<int>(registers(0)); // n
  if (!opcode.take(fmt::format("m{}n{}k{}", isWgmma ? 64 : 16, in.variant, 256 / type.bits)))
    return nullptr;
  if (isWgmma)
    return !in.operands[1].isVector || registers(1) == 4 ? multiplyInWarpgroup : nullptr;
  bool fits = registers(0) == 4 && registers(1) == 4 && registers(2) == 2 && registers(3) == 4;
  return fits && opcode.take("row") && opcode.take("col") ? multiplyInWarp : nullptr;
}

} // namespace lfc::ptx
