#pragma once

#include "runtime/data/Sequence.h"
#include "runtime/data/TokenFile.h"
#include "runtime/options/DataOptions.h"

namespace lfc::runtime {

struct Prompt {
  std::vector<int32_t> tokens;
  /// The tokens that end a completion of it.
  std::vector<int32_t> stops;
  /// A JSON object with the data's columns, for reward functions.
  std::string_view record;
};

/// One set's prompts that leave room for a completion.
class Prompts final : public SequenceSource {
public:
  /// All ranks call it together. Throws InputError.
  Prompts(const TokenFile::Name &name, const SequenceFormat &format, TooLong tooLong, Job &job,
          Log &log);

  Prompt at(uint64_t number) const;

  uint64_t sequenceCount() const override { return kept.size(); }
  void read(uint64_t number, Sequence &sequence) const override;
  SequenceSize sizeOf(uint64_t number) const override;
  const std::string &fingerprint() const override { return text; }
  void checkUnchanged() const override;

private:
  /// A prompt that is cut keeps its end, which is what a completion follows.
  TokenFile::Run tokensOf(uint64_t number) const;

  uint64_t longest;
  std::shared_ptr<const TokenFile> ids, stops, records;
  std::vector<uint64_t> kept; ///< by their numbers in the files
  std::string text;
};

} // namespace lfc::runtime
