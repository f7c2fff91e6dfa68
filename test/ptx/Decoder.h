// Gives each instruction its handler. Each family of instructions has a file and a decoder.

#pragma once

#include "test/ptx/Program.h"

#include <initializer_list>

namespace lfc::ptx {

/// An opcode's name and modifiers. A decoder takes those that it models, and any that is left over
/// makes the instruction unknown.
class Opcode {
public:
  explicit Opcode(std::string_view text);

  bool take(std::string_view modifier);
  /// The place in `choices` of the one that was there, or -1.
  int takeOneOf(std::initializer_list<std::string_view> choices);
  /// For modifiers that make no difference here, such as hints for caches.
  void ignore(std::initializer_list<std::string_view> choices);
  Space takeSpace();

  std::string_view name;
  std::vector<std::string_view> modifiers;
  std::vector<Type> types;
};

/// Throws if the instruction is unknown.
void decode(Instruction &instruction);

/// Each returns null for what is not its own.
Handler decodeInteger(Opcode &opcode, Instruction &in);
Handler decodeFloating(Opcode &opcode, Instruction &in);
Handler decodeMove(Opcode &opcode, Instruction &in);
Handler decodeMemory(Opcode &opcode, Instruction &in);
Handler decodeAsyncCopy(Opcode &opcode, Instruction &in);
Handler decodeSynchronization(Opcode &opcode, Instruction &in);
Handler decodeTensorCore(Opcode &opcode, Instruction &in);

} // namespace lfc::ptx
