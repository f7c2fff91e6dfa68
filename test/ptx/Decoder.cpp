#include "test/ptx/Decoder.h"

#include "test/ptx/Fault.h"

#include <algorithm>

namespace lfc::ptx {

Opcode::Opcode(std::string_view text) : name(text.substr(0, text.find('.'))) {
  for (text.remove_prefix(name.size()); !text.empty();) {
    std::string_view word = text.substr(1, text.find('.', 1) - 1);
    text.remove_prefix(word.size() + 1);
    if (std::optional<Type> type = typeNamed(word))
      types.push_back(*type);
    else
      modifiers.push_back(word);
  }
}

bool Opcode::take(std::string_view modifier) { return std::erase(modifiers, modifier) > 0; }

int Opcode::takeOneOf(std::initializer_list<std::string_view> choices) {
  auto found = std::ranges::find_if(choices, [&](std::string_view word) { return take(word); });
  return found == choices.end() ? -1 : static_cast<int>(found - choices.begin());
}

void Opcode::ignore(std::initializer_list<std::string_view> choices) {
  for (std::string_view word : choices)
    take(word);
}

Space Opcode::takeSpace() {
  // With no clusters, a block's shared memory is all that its cluster has.
  if (takeOneOf({"shared", "shared::cta", "shared::cluster"}) >= 0)
    return Space::Shared;
  if (takeOneOf({"global", "const"}) >= 0)
    return Space::Global;
  if (takeOneOf({"param", "param::entry"}) >= 0)
    return Space::Parameter;
  return take("local") ? Space::Local : Space::Generic;
}

void decode(Instruction &instruction) {
  Opcode opcode(instruction.opcode);
  if (!opcode.types.empty()) {
    instruction.type = opcode.types.front();
    instruction.sourceType = opcode.types.back();
  }
  if (opcode.take("aligned"))
    instruction.quorum = Instruction::WholeWarp;
  for (auto decoder : {decodeMove, decodeMemory, decodeAsyncCopy, decodeSynchronization,
                       decodeTensorCore, decodeFloating, decodeInteger}) {
    Opcode rest = opcode;
    Instruction decoded = instruction;
    decoded.handler = decoder(rest, decoded);
    if (decoded.handler && rest.modifiers.empty()) {
      instruction = std::move(decoded);
      return;
    }
  }
  throw Fault("line {}: unknown instruction {}", instruction.line, instruction.opcode);
}

} // namespace lfc::ptx
