// PTX text as a stream of words and punctuation.

#pragma once

#include <cstdint>
#include <string_view>

namespace lfc::ptx {

class Tokens {
public:
  explicit Tokens(std::string_view text) : rest(text) { next(); }

  /// Empty at the end of the text.
  std::string_view peek() const { return current; }
  int line() const { return currentLine; }
  std::string_view next();
  bool accept(std::string_view token);
  void expect(std::string_view token);
  bool isAtNumber() const;
  /// An integer, or the bits of a floating-point number.
  uint64_t number();
  void skipLine();
  void skipThrough(std::string_view token);

private:
  void skipSpace();

  std::string_view rest, current = " ";
  int currentLine = 1;
};

} // namespace lfc::ptx
