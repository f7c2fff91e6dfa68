#include "test/ptx/Tokens.h"

#include "test/ptx/Fault.h"
#include "test/ptx/Types.h"

#include <algorithm>
#include <cctype>
#include <string>

namespace lfc::ptx {
namespace {

bool isWordCharacter(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '$' || c == '%' ||
         c == '.';
}

/// Opcodes keep their modifiers, but each directive is a token of its own.
size_t tokenLength(std::string_view text) {
  if (text.empty())
    return 0;
  if (text[0] == '"')
    return std::min(text.find('"', 1), text.size() - 1) + 1;
  size_t length = 1;
  while (isWordCharacter(text[0]) && length < text.size()) {
    if (text.substr(length).starts_with("::"))
      length += 2;
    else if (isWordCharacter(text[length]) && (text[0] != '.' || text[length] != '.'))
      ++length;
    else
      break;
  }
  return length;
}

} // namespace

void Tokens::skipSpace() {
  while (!rest.empty()) {
    size_t length = 1;
    if (rest.starts_with("//"))
      length = std::min(rest.find('\n'), rest.size());
    else if (rest.starts_with("/*"))
      length = std::min(rest.find("*/"), rest.size() - 2) + 2;
    else if (!std::isspace(static_cast<unsigned char>(rest[0])))
      return;
    currentLine += std::count(rest.begin(), rest.begin() + length, '\n');
    rest.remove_prefix(length);
  }
}

std::string_view Tokens::next() {
  if (current.empty())
    throw Fault("the text ends too soon");
  skipSpace();
  std::string_view token = std::exchange(current, rest.substr(0, tokenLength(rest)));
  rest.remove_prefix(current.size());
  return token;
}

bool Tokens::accept(std::string_view token) {
  if (current != token)
    return false;
  next();
  return true;
}

void Tokens::expect(std::string_view token) {
  if (!accept(token))
    throw Fault("line {}: found '{}' where '{}' belongs", currentLine, current, token);
}

bool Tokens::isAtNumber() const {
  return current == "-" || (!current.empty() && current[0] >= '0' && current[0] <= '9');
}

uint64_t Tokens::number() {
  if (!isAtNumber())
    throw Fault("line {}: found '{}' where a number belongs", currentLine, current);
  bool isNegative = accept("-");
  std::string text(next());
  if (text.starts_with("0f") || text.starts_with("0d") || text.starts_with("0F"))
    return std::stoull(text.substr(2), nullptr, 16);
  if (text.find('.') != std::string::npos)
    return bitsOf(isNegative ? -std::stof(text) : std::stof(text));
  uint64_t value = std::stoull(text, nullptr, 0);
  return isNegative ? -value : value;
}

void Tokens::skipLine() {
  for (int skipped = currentLine; currentLine == skipped && !current.empty();)
    next();
}

void Tokens::skipThrough(std::string_view token) {
  while (next() != token) {
  }
}

} // namespace lfc::ptx
