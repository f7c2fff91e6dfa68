#pragma once

#include "runtime/support/File.h"
#include "runtime/support/Log.h"

#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace lfc::runtime {

/// A Megatron .bin/.idx pair of any integer type, as one stream of tokens.
class TokenFile {
public:
  /// Reads both files through once. Throws InputError if they are missing or inconsistent, hold
  /// fine-tuning samples, or have a token outside the vocabulary. Messages name the recipe `key`.
  TokenFile(const std::string &key, std::string prefix, uint64_t vocabulary, Log &log);

  /// Whether both files are there, and the index describes the .bin. Reads no token.
  static bool isWhole(const std::string &prefix);

  uint64_t size() const { return tokenCount; }
  /// XXH3-64 of the tokens as i32, whatever type they are stored in.
  uint64_t fingerprint() const { return hash; }
  void read(uint64_t first, std::span<int32_t> tokens) const;

  struct TokenType;

private:
  explicit TokenFile(std::string prefix) : prefix(std::move(prefix)) {}

  void readIndex(const std::string &key, uint64_t binBytes);
  void scan(const std::string &key, const InputFile &bin);

  std::string prefix;
  uint64_t vocabulary = 0;
  const TokenType *type = nullptr;
  uint64_t tokenCount = 0;
  uint64_t hash = 0;
  std::optional<MappedFile> mapping;
};

} // namespace lfc::runtime
