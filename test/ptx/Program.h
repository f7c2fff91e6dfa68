// Parsed PTX. Every operand is a slot of a warp's register file, constants and addresses of
// variables too.

#pragma once

#include "test/ptx/Types.h"

#include <list>
#include <map>
#include <string>
#include <vector>

namespace lfc::ptx {

/// A set of a warp's lanes.
using Lanes = uint32_t;
constexpr Lanes allLanes = ~Lanes{0};

template <typename Body>
void forEachLane(Lanes lanes, Body body) {
  for (; lanes; lanes &= lanes - 1)
    body(std::countr_zero(lanes));
}

enum class Space : uint8_t { Generic, Global, Shared, Local, Parameter };

/// The first slots. `_` names the sink. Kernels are launched in one dimension.
enum FixedSlot : uint8_t {
  Sink,
  Zero,
  ThreadId,
  ThreadCount,
  BlockId,
  BlockCount,
  LaneId,
  FirstFree
};

/// The GPU keeps the shared memory below this for itself.
constexpr uint32_t firstSharedAddress = 1024;

struct Operand {
  /// Several for `{a, b}`, `a|b` and `[map, {x, y}]`.
  std::vector<int> slots;
  int64_t offset = 0;
  bool isAddress = false, isVector = false, isNegated = false;
};

struct Instruction;
struct Warp;

/// Returns false if the lanes must wait, and try again.
using Handler = bool (*)(const Instruction &, Warp &, Lanes);

struct Instruction {
  enum Flow : uint8_t { Next, Branch, Exit };
  /// Who must be at the instruction before it runs.
  enum Quorum : uint8_t { Anyone, WholeWarp, MaskInLastOperand };
  enum Flag : uint16_t {
    FlushesToZero = 1 << 0,
    Saturates = 1 << 1,
    StaysFinite = 1 << 2,
    KeepsNan = 1 << 3,
    Relu = 1 << 4,
    RoundsToInteger = 1 << 5,
    Transposes = 1 << 6,
    ReadsCarry = 1 << 7,
    WritesCarry = 1 << 8,
  };

  /// An operand that is left out reads as zero.
  int slot(size_t operand) const {
    return operand < operands.size() ? operands[operand].slots[0] : Zero;
  }
  bool has(Flag flag) const { return flags & flag; }

  int line = 0;
  std::string opcode;
  Operand guard;
  std::vector<Operand> operands;

  Handler handler = nullptr;
  Flow flow = Next;
  Quorum quorum = Anyone;
  /// Whether the first operand is written, unless it is an address.
  bool hasResult = true;
  Type type, sourceType;
  Space space = Space::Generic;
  Rounding rounding = Rounding::Nearest;
  uint16_t flags = 0;
  /// Which of a handler's forms this is.
  int variant = 0;

  /// Of a branch.
  size_t target = 0;
  /// The place in reverse postorder. Lanes of lower rank run first, so that a warp reconverges.
  int rank = 0;
};

struct Parameter {
  size_t offset, size;
  bool isArray;
};

struct Kernel {
  std::vector<Instruction> code;
  int slots = FirstFree;
  std::map<int, uint64_t> constants;
  std::vector<Parameter> parameters;
  size_t parameterBytes = 0, localBytes = 0;
  /// Where the static shared memory ends, and the dynamic starts.
  size_t sharedEnd = firstSharedAddress;
  int64_t fewestThreads = 1, mostThreads = 1024;
};

struct Program {
  std::map<std::string, Kernel> kernels;
  /// The contents of `.global` and `.const` variables.
  std::list<std::vector<std::byte>> variables;
};

} // namespace lfc::ptx
