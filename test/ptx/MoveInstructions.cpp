// Moves between registers, within a lane and across a warp.

#include "test/ptx/Block.h"
#include "test/ptx/Decoder.h"

namespace lfc::ptx {
namespace {

bool moveRegister(const Instruction &in, Warp &warp, Lanes lanes) {
  Register &result = warp.operand(in, 0), &source = warp.operand(in, 1);
  forEachLane(lanes, [&](int lane) { result[lane] = source[lane]; });
  return true;
}

/// `mov d, {a, b}` and `mov {a, b}, d`, with `a` in the low bits.
bool repack(const Instruction &in, Warp &warp, Lanes lanes) {
  const std::vector<int> &results = in.operands[0].slots, &sources = in.operands[1].slots;
  Type part{Type::Unsigned, static_cast<uint8_t>(in.type.bits / sources.size())};
  forEachLane(lanes, [&](int lane) {
    uint64_t whole = 0;
    for (size_t i = 0; i < sources.size(); ++i)
      whole |= part.extend(warp.registers[sources[i]][lane]) << i * part.bits;
    for (size_t i = 0; i < results.size(); ++i)
      warp.registers[results[i]][lane] = whole >> i * in.type.bits / results.size();
  });
  return true;
}

bool selectByPredicate(const Instruction &in, Warp &warp, Lanes lanes) {
  Register &result = warp.operand(in, 0), &a = warp.operand(in, 1), &b = warp.operand(in, 2);
  const Operand &predicate = in.operands.at(3);
  forEachLane(lanes,
              [&](int lane) { result[lane] = warp.isTrue(predicate, lane) ? a[lane] : b[lane]; });
  return true;
}

/// The variant is 1 for `cvta.to`, which leaves the generic space.
bool convertAddress(const Instruction &in, Warp &warp, Lanes lanes) {
  forEachLane(lanes, [&](int lane) {
    uint64_t address = warp.operand(in, 1)[lane];
    warp.operand(in, 0)[lane] = address + (in.variant ? -windowOf(in.space) : windowOf(in.space));
  });
  return true;
}

enum ShuffleMode : uint8_t { ShuffleUp, ShuffleDown, ShuffleButterfly, ShuffleIndex };

bool shuffle(const Instruction &in, Warp &warp, Lanes lanes) {
  Register values = warp.operand(in, 1);
  forEachLane(lanes, [&](int lane) {
    int b = static_cast<int>(warp.operand(in, 2)[lane] & 31);
    int c = static_cast<int>(warp.operand(in, 3)[lane] & 0x1f1f), segment = c >> 8;
    int bound = (lane & segment) | (c & 31 & ~segment);
    int source = in.variant == ShuffleUp          ? lane - b
                 : in.variant == ShuffleDown      ? lane + b
                 : in.variant == ShuffleButterfly ? lane ^ b
                                                  : (lane & segment) | (b & ~segment);
    bool isInRange = in.variant == ShuffleUp ? source >= bound : source <= bound;
    source = isInRange ? source : lane;
    warp.operand(in, 0)[lane] = lanes >> source & 1 ? values[source] : UINT64_MAX;
    if (in.operands[0].slots.size() == 2)
      warp.registers[in.operands[0].slots[1]][lane] = isInRange;
  });
  return true;
}

enum VoteMode : uint8_t { VoteAll, VoteAny, VoteUniform, VoteBallot };

bool vote(const Instruction &in, Warp &warp, Lanes lanes) {
  Lanes ayes = 0;
  forEachLane(lanes, [&](int lane) { ayes |= Lanes{warp.isTrue(in.operands[1], lane)} << lane; });
  forEachLane(lanes, [&](int lane) {
    Lanes voters = lanes & warp.operand(in, 2)[lane], ballot = ayes & voters;
    warp.operand(in, 0)[lane] = in.variant == VoteAll       ? ballot == voters
                                : in.variant == VoteAny     ? ballot != 0
                                : in.variant == VoteUniform ? ballot == voters || ballot == 0
                                                            : ballot;
  });
  return true;
}

bool elect(const Instruction &in, Warp &warp, Lanes lanes) {
  int leader = std::countr_zero(lanes);
  forEachLane(lanes, [&](int lane) {
    warp.operand(in, 0)[lane] = leader;
    warp.registers[in.operands[0].slots.at(1)][lane] = lane == leader;
  });
  return true;
}

} // namespace

Handler decodeMove(Opcode &opcode, Instruction &in) {
  if (opcode.name == "mov" && in.operands.size() == 2)
    return in.operands[0].isVector || in.operands[1].isVector ? repack : moveRegister;
  if (opcode.name == "selp")
    return selectByPredicate;
  if (opcode.name == "cvta") {
    in.variant = opcode.take("to");
    in.space = opcode.takeSpace();
    return convertAddress;
  }

  if (!opcode.take("sync") || in.operands.size() < 2)
    return nullptr;
  in.quorum = Instruction::MaskInLastOperand;
  if (opcode.name == "shfl") {
    in.variant = opcode.takeOneOf({"up", "down", "bfly", "idx"});
    return in.variant < 0 ? nullptr : shuffle;
  }
  if (opcode.name == "vote") {
    in.variant = opcode.takeOneOf({"all", "any", "uni", "ballot"});
    return in.variant < 0 ? nullptr : vote;
  }
  return opcode.name == "elect" ? elect : nullptr;
}

} // namespace lfc::ptx
