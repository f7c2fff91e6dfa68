#pragma once

#include "runtime/data/WatchedFile.h"
#include "runtime/ranks/Job.h"
#include "runtime/support/Log.h"

#include <memory>
#include <optional>

namespace lfc::runtime {

/// A Megatron .bin/.idx pair of any integer type, as one stream of tokens.
class TokenFile {
public:
  /// All but the first are the files of fine-tuning samples. Labels may be negative.
  enum class Content { Text, Ids, Labels, Mask, Bytes };
  struct Name {
    std::string key; ///< of the recipe, for messages
    std::string prefix;
    Content content = Content::Text;
  };
  /// Tokens from `first` on.
  struct Run {
    uint64_t first = 0, count = 0;
  };

  /// All ranks call it together, and each pair is read through once, by one of them. Throws
  /// InputError if files are missing or inconsistent, hold samples in the place of text, or have a
  /// token outside the vocabulary.
  static std::vector<std::shared_ptr<const TokenFile>>
  open(std::span<const Name> names, uint64_t vocabulary, Job &job, Log &log);

  /// Whether both files are there, and the index describes the .bin. Reads no token.
  static bool isWhole(const std::string &prefix);

  uint64_t size() const { return tokenCount; }
  /// XXH3-64 of the tokens as i32, whatever type they are stored in.
  uint64_t fingerprint() const { return hash; }
  /// Throws RunError if either file is no longer what was opened.
  void checkUnchanged() const;
  void read(uint64_t first, std::span<int32_t> tokens) const;
  std::vector<int32_t> tokensAt(uint64_t first, uint64_t count) const;
  /// As it is stored.
  std::span<const std::byte> bytesOf(Run run) const;

  uint64_t sequenceCount() const { return sequences; }
  Run sequence(uint64_t number) const;
  /// The first token of a document that begins after `token`, or the count of all.
  uint64_t nextDocument(uint64_t token) const;

  struct TokenType;

private:
  /// Reads only the index's header.
  TokenFile(const Name &name, uint64_t vocabulary);

  InputError badIndex(const std::string &reason) const;
  void readHeader();
  void checkIndex() const;
  uint64_t scan() const;
  uint64_t hashIndex() const;

  std::string key;
  std::string prefix;
  uint64_t vocabulary;
  bool takesNegative;
  const TokenType *type = nullptr;
  uint64_t sequences = 0, boundaries = 0;
  uint64_t binBytes = 0;
  uint64_t tokenCount = 0;
  uint64_t hash = 0, indexHash = 0;
  std::optional<WatchedFile> mapping, indexMapping;
};

} // namespace lfc::runtime
