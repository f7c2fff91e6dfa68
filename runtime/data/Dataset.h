#pragma once

#include "runtime/data/Sequence.h"
#include "runtime/options/DataOptions.h"
#include "runtime/ranks/Job.h"
#include "runtime/support/Log.h"

#include <memory>

namespace lfc::runtime {

/// An endless stream of sequences. Each is a pure function of its position, so a count of them is
/// all the state there is, whatever the batch size.
class Dataset {
public:
  /// A run of one set's sequences, or endless random tokens where there is no set.
  struct Source {
    std::shared_ptr<const SequenceSource> set;
    uint64_t firstSequence = 0;
    uint64_t sequences = 0;
    double weight = 1;
  };

  Dataset(std::vector<Source> sources, SequenceFormat format, bool shuffle, uint64_t seed);

  /// The sum of the sources' sequences; empty if one is endless.
  std::optional<uint64_t> epochSequences() const { return sequencesInEpoch; }
  /// The sequences of the batch at `position`: `batchSize`, or fewer where an epoch ends.
  uint64_t batchSequences(uint64_t position, uint64_t batchSize) const;
  /// How many batches lead from position `begin` to `end`.
  uint64_t batchCount(uint64_t begin, uint64_t end, uint64_t batchSize) const;

  // These three allocate nothing.

  /// A set and a number in it. Random tokens have no set, and the number counts all that were
  /// drawn.
  struct Place {
    const SequenceSource *set;
    uint64_t sequence, key;
  };
  Place locate(uint64_t position) const;
  void readSequence(uint64_t position, Sequence &sequence) const;
  /// Of so many sequences from `position` on.
  SequenceSize sizeOf(uint64_t position, uint64_t sequences = 1) const;

  /// Identifies the sources by content and weight. Checkpoints compare this text.
  std::string fingerprint() const;
  void checkUnchanged() const;

private:
  std::vector<Source> sources;
  /// Of the sequences that earlier sources leave, the share that each takes, in units of 2^-32.
  std::vector<uint64_t> shares;
  SequenceFormat format;
  bool shuffle;
  uint64_t seed;
  std::optional<uint64_t> sequencesInEpoch;
};

/// So many of a data set's sequences, from `position` on. The rest of a global batch does not
/// count.
struct Batch {
  const Dataset *data = nullptr;
  uint64_t position = 0;
  uint64_t sequences = 0;
  /// Of further sequences, which count in the step's means but need no computing.
  uint64_t idleTargets = 0, idleSequences = 0;

  bool operator==(const Batch &) const = default;
};

struct Data {
  Dataset training;
  std::optional<Dataset> validation;

  /// Throws RunError if a file has been rewritten or cut short since it was opened.
  void checkUnchanged() const;
};

/// Opens and checks every file, on all ranks together. Throws InputError.
Data openData(const DataOptions &options, const SequenceFormat &format, uint64_t seed, Job &job,
              Log &log);

} // namespace lfc::runtime
