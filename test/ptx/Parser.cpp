#include "test/ptx/Parser.h"

#include "test/ptx/Decoder.h"
#include "test/ptx/Fault.h"
#include "test/ptx/Tokens.h"

#include <algorithm>
#include <cstring>

namespace lfc::ptx {
namespace {

struct Variable {
  std::string name;
  size_t elementBytes = 0, alignment = 0;
  /// 0 for `[]`.
  size_t elements = 1;
  bool isArray = false;
  /// Of a global variable.
  const std::byte *storage = nullptr;
};

using Variables = std::map<std::string, Variable>;

/// What follows the state space.
Variable parseVariable(Tokens &tokens) {
  Variable variable;
  bool isPointer = false;
  while (tokens.peek().starts_with('.')) {
    std::string_view word = tokens.next();
    isPointer |= word == ".ptr";
    if (std::optional<Type> type = typeNamed(word.substr(1)))
      variable.elementBytes = type->bytes();
    else if (word == ".align")
      variable.alignment = tokens.number();
  }
  if (variable.elementBytes == 0)
    throw Fault("line {}: {} has no known type", tokens.line(), tokens.peek());
  if (isPointer || variable.alignment == 0) // a pointer's alignment is that of its target
    variable.alignment = variable.elementBytes;
  variable.name = tokens.next();
  if (tokens.accept("[")) {
    variable.isArray = true;
    variable.elements = tokens.isAtNumber() ? tokens.number() : 0;
    tokens.expect("]");
  }
  return variable;
}

/// Returns the variable's address in a space that ends at `end`, which moves on.
size_t place(const Variable &variable, size_t &end) {
  size_t start = (end + variable.alignment - 1) / variable.alignment * variable.alignment;
  end = start + variable.elements * variable.elementBytes;
  return start;
}

/// A search that takes the later successor first ranks a loop's exit after its body. A block that
/// LLVM moved out of line still comes before the join.
void rankInstructions(std::vector<Instruction> &code) {
  std::vector<bool> isVisited(code.size());
  std::vector<std::pair<size_t, bool>> stack = {{0, false}};
  int rank = static_cast<int>(code.size());
  while (!stack.empty()) {
    auto [at, isFinished] = stack.back();
    stack.pop_back();
    Instruction &instruction = code[at];
    if (isFinished)
      instruction.rank = rank--;
    if (isVisited[at])
      continue;
    isVisited[at] = true;
    stack.emplace_back(at, true);
    bool branches = instruction.flow == Instruction::Branch;
    if (branches && instruction.target <= at)
      stack.emplace_back(instruction.target, false);
    if (instruction.flow == Instruction::Next || !instruction.guard.slots.empty())
      stack.emplace_back(at + 1, false);
    if (branches && instruction.target > at)
      stack.emplace_back(instruction.target, false);
  }
  for (Instruction &instruction : code)
    instruction.rank = instruction.flow == Instruction::Exit ? 0 : instruction.rank;
}

class KernelParser {
public:
  KernelParser(Tokens &tokens, const Variables &globals) : tokens(tokens), globals(globals) {
    scopes[0].slots = {{"_", Sink},           {"%tid.x", ThreadId},      {"%ntid.x", ThreadCount},
                       {"%ctaid.x", BlockId}, {"%nctaid.x", BlockCount}, {"%laneid", LaneId}};
    // Time stands still, as waits block and a hang is reported as a deadlock.
    for (const char *name :
         {"%tid.y", "%tid.z", "%ctaid.y", "%ctaid.z", "%clock64", "%globaltimer"})
      scopes[0].slots[name] = Zero;
  }

  /// What follows the kernel's name.
  Kernel parse() && {
    parseSignature();
    do
      parseStatement();
    while (scope != 0);
    kernel.code.push_back({.line = tokens.line(), .opcode = "exit", .flow = Instruction::Exit});
    for (const Jump &jump : jumps)
      kernel.code[jump.from].target = findLabel(jump);
    for (auto [slot, variable] : dynamicShared)
      kernel.constants[slot] = place(*variable, kernel.sharedEnd);
    rankInstructions(kernel.code);
    return std::move(kernel);
  }

private:
  struct Scope {
    size_t parent = 0;
    /// A register gets its slot when it is first used.
    std::map<std::string, int> slots;
    std::map<std::string, size_t> labels;
  };
  struct Jump {
    size_t from, scope;
    std::string label;
  };
  static constexpr int unused = -1;

  void parseSignature() {
    tokens.expect("(");
    while (tokens.accept(".param")) {
      Variable variable = parseVariable(tokens);
      size_t offset = declare(variable, kernel.parameterBytes);
      kernel.parameters.push_back({offset, kernel.parameterBytes - offset, variable.isArray});
      tokens.accept(",");
    }
    tokens.expect(")");
    while (tokens.peek() != "{") {
      std::string_view word = tokens.next();
      if (word == ".maxntid" || word == ".reqntid")
        kernel.mostThreads = static_cast<int64_t>(tokens.number());
      if (word == ".reqntid")
        kernel.fewestThreads = kernel.mostThreads;
    }
  }

  void parseStatement() {
    if (tokens.accept("{")) {
      scopes.push_back({scope});
      scope = scopes.size() - 1;
    } else if (tokens.accept("}")) {
      scope = scopes[scope].parent;
    } else if (tokens.peek() == ".loc") {
      tokens.skipLine();
    } else if (tokens.accept(".pragma")) {
      tokens.skipThrough(";");
    } else if (tokens.accept(".reg")) {
      parseRegisters();
    } else if (tokens.accept(".shared")) {
      declare(parseVariable(tokens), kernel.sharedEnd);
    } else if (tokens.accept(".local")) {
      declare(parseVariable(tokens), kernel.localBytes);
    } else if (!tokens.accept(";")) {
      parseInstructionOrLabel();
    }
  }

  void parseRegisters() {
    tokens.next();
    do {
      std::string name(tokens.next());
      if (tokens.accept("<")) {
        for (uint64_t i = 0, count = tokens.number(); i < count; ++i)
          scopes[scope].slots[name + std::to_string(i)] = unused;
        tokens.expect(">");
      } else {
        scopes[scope].slots[name] = unused;
      }
    } while (tokens.accept(","));
  }

  void parseInstructionOrLabel() {
    Instruction instruction{.line = tokens.line()};
    if (tokens.accept("@"))
      instruction.guard = parseOperand();
    instruction.opcode = tokens.next();
    if (tokens.accept(":")) {
      scopes[scope].labels[instruction.opcode] = kernel.code.size();
      return;
    }
    if (instruction.opcode == "bra" || instruction.opcode == "bra.uni") {
      instruction.flow = Instruction::Branch;
      jumps.push_back({kernel.code.size(), scope, std::string(tokens.next())});
    } else if (instruction.opcode == "ret" || instruction.opcode == "exit") {
      instruction.flow = Instruction::Exit;
    } else {
      for (bool hasMore = tokens.peek() != ";"; hasMore; hasMore = tokens.accept(","))
        instruction.operands.push_back(parseOperand());
      decode(instruction);
    }
    tokens.expect(";");
    kernel.code.push_back(std::move(instruction));
  }

  Operand parseOperand() {
    Operand operand;
    operand.isNegated = tokens.accept("!");
    operand.isAddress = tokens.accept("[");
    if (tokens.peek() != "{")
      operand.slots.push_back(parseValue());
    if (tokens.accept("|"))
      operand.slots.push_back(parseValue());
    if (operand.isAddress && (tokens.accept("+") || tokens.peek() == "-"))
      operand.offset = static_cast<int64_t>(tokens.number());
    if (operand.slots.empty() || (operand.isAddress && tokens.accept(","))) {
      operand.isVector = true;
      tokens.expect("{");
      do
        operand.slots.push_back(parseValue());
      while (tokens.accept(","));
      tokens.expect("}");
    }
    if (operand.isAddress)
      tokens.expect("]");
    return operand;
  }

  int parseValue() {
    if (tokens.isAtNumber())
      return constant(tokens.number());
    int line = tokens.line();
    std::string name(tokens.next());
    for (size_t at = scope;; at = scopes[at].parent) {
      if (auto found = scopes[at].slots.find(name); found != scopes[at].slots.end()) {
        if (found->second == unused)
          found->second = kernel.slots++;
        return found->second;
      }
      if (at == 0)
        break;
    }
    auto global = globals.find(name);
    if (global == globals.end())
      throw Fault("line {}: {} is not declared", line, name);
    return scopes[0].slots[name] = addressOf(global->second);
  }

  /// A kernel has room for only those of the module's shared variables that it uses.
  int addressOf(const Variable &variable) {
    if (variable.storage)
      return constant(reinterpret_cast<uintptr_t>(variable.storage));
    if (variable.elements != 0)
      return constant(place(variable, kernel.sharedEnd));
    dynamicShared.emplace_back(kernel.slots, &variable);
    return kernel.slots++;
  }

  size_t declare(const Variable &variable, size_t &end) {
    size_t address = place(variable, end);
    scopes[scope].slots[variable.name] = constant(address);
    return address;
  }

  int constant(uint64_t value) {
    auto [found, isNew] = constantSlots.try_emplace(value, kernel.slots);
    if (isNew)
      kernel.constants[kernel.slots++] = value;
    return found->second;
  }

  size_t findLabel(const Jump &jump) const {
    for (size_t at = jump.scope; at != 0; at = scopes[at].parent)
      if (auto found = scopes[at].labels.find(jump.label); found != scopes[at].labels.end())
        return found->second;
    throw Fault("line {}: there is no label {}", kernel.code[jump.from].line, jump.label);
  }

  Tokens &tokens;
  const Variables &globals;
  Kernel kernel;
  std::vector<Scope> scopes = std::vector<Scope>(1);
  size_t scope = 0;
  std::map<uint64_t, int> constantSlots;
  std::vector<Jump> jumps;
  std::vector<std::pair<int, const Variable *>> dynamicShared;
};

std::vector<std::byte> parseInitializer(Tokens &tokens, const Variable &variable) {
  std::vector<std::byte> bytes(variable.elements * variable.elementBytes);
  if (!tokens.accept("="))
    return bytes;
  tokens.accept("{");
  for (size_t at = 0; at < bytes.size() && tokens.isAtNumber(); at += variable.elementBytes) {
    uint64_t value = tokens.number();
    std::memcpy(&bytes[at], &value, variable.elementBytes);
    tokens.accept(",");
  }
  tokens.accept("}");
  return bytes;
}

} // namespace

Program parseProgram(std::string_view text) {
  Program program;
  Variables globals;
  for (Tokens tokens(text); !tokens.peek().empty();) {
    int line = tokens.line();
    std::string_view word = tokens.next();
    if (word == ".version" || word == ".target" || word == ".address_size" || word == ".file") {
      tokens.skipLine();
    } else if (word == ".section") {
      tokens.skipThrough("}");
    } else if (word == ".entry") {
      std::string name(tokens.next());
      program.kernels[name] = KernelParser(tokens, globals).parse();
    } else if (word == ".shared" || word == ".global" || word == ".const") {
      Variable variable = parseVariable(tokens);
      if (word != ".shared")
        variable.storage =
            program.variables.emplace_back(parseInitializer(tokens, variable)).data();
      tokens.expect(";");
      globals[variable.name] = variable;
    } else if (word != ".visible" && word != ".extern" && word != ".weak") {
      throw Fault("line {}: unknown directive {}", line, word);
    }
  }
  return program;
}

} // namespace lfc::ptx
