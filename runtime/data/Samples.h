// Fine-tuning data, in MindSpeed's files: PREFIX_packed_KEY_document, with sample i in sequence i.

#pragma once

#include "runtime/data/Sequence.h"
#include "runtime/data/TokenFile.h"
#include "runtime/options/DataOptions.h"

namespace lfc::runtime {

/// The prefix of the .bin/.idx pair that holds `key`.
std::string sampleFile(const std::string &prefix, std::string_view key);

/// The prefixes of the .bin/.idx pairs that a task needs. The mask's and the images' come last, if
/// they are there.
std::vector<std::string> tokenFilesOf(const std::string &prefix, schema::Objective objective);

/// Throws InputError if the set is of another task's kind.
void checkKind(const TokenFile::Name &name, schema::Objective objective);

/// The most tokens of a sample that fits a sequence. But for a reward, its last is only a target.
inline uint64_t longestSample(uint64_t seqLength, schema::Objective objective) {
  return seqLength + (objective == schema::Objective::Reward ? 0 : 1);
}

/// One set's samples or pairs that fit a sequence.
class Samples {
public:
  /// All ranks call it together. Throws InputError.
  Samples(const TokenFile::Name &name, const SequenceFormat &format, TooLong tooLong, Job &job,
          Log &log);

  uint64_t size() const { return pieces.size() / sideCount(format.objective); }
  /// The sequences that `count` of them make, from `first` on.
  std::shared_ptr<const SequenceSource> sequencesOf(uint64_t first, uint64_t count) const;

  /// A sample, or one side of a pair.
  struct Piece {
    uint64_t first;
    uint32_t length, counted;
  };
  struct Side {
    std::shared_ptr<const TokenFile> ids, labels;
    /// Null, or for each sequence of `ids` its stored images.
    std::shared_ptr<const TokenFile> images;

    /// Of the sequence that begins at this token.
    StoredImages imagesAt(uint64_t first) const;
  };

private:
  SequenceFormat format;
  std::vector<Side> sides;
  std::vector<Piece> pieces;
};

/// Reads a set through, checks it, and gives what is kept of each sample. Throws InputError.
std::vector<Samples::Piece> surveySamples(const TokenFile::Name &name, const SequenceFormat &format,
                                          TooLong tooLong, const std::vector<Samples::Side> &sides,
                                          const TokenFile *mask, Log &log);

} // namespace lfc::runtime
