// XXH3-64, whose values are part of the artifact and checkpoint formats.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace lfc {

uint64_t hashBytes(std::span<const std::byte> bytes, uint64_t seed = 0);

inline uint64_t hashText(std::string_view text, uint64_t seed = 0) {
  return hashBytes(std::as_bytes(std::span(text)), seed);
}

class InputFile;

/// `hashBytes` of data that arrives in pieces.
class Hasher {
public:
  explicit Hasher(uint64_t seed = 0);
  ~Hasher();

  void add(std::span<const std::byte> bytes);
  /// All of its content. Throws InputError.
  void add(const InputFile &file);
  uint64_t value() const;

private:
  struct State;
  std::unique_ptr<State> state;
};

} // namespace lfc
