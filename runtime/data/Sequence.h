#pragma once

#include "runtime/artifact/Objectives.h"
#include "runtime/data/Images.h"

#include <optional>
#include <string>

namespace lfc::runtime {

struct SequenceFormat {
  uint64_t seqLength = 0;
  uint64_t vocabulary = 0;
  schema::Objective objective = schema::Objective::Pretrain;
  bool packed = false;
  uint64_t pairsPerSequence = 1;
  /// transformers reads a reward at a sample's last token that is not this one.
  std::optional<int32_t> paddingToken;
  ImageFormat images;
  /// Where sequences begin with a prompt: the most tokens that it may have.
  uint64_t longestPrompt = 0;
};

/// What `global_batch_size` counts: a run of text, a sample, a pair, or several of those packed
/// together. Pairs have two *sides*, one after the other in each array. Only construction
/// allocates.
class Sequence {
public:
  explicit Sequence(const SequenceFormat &format);

  /// Leaves only padding: token 0 with no target.
  void clear();
  /// Where the next `count` tokens of a side go, which are one sample; and their targets.
  struct Room {
    std::span<int32_t> tokens, targets;
  };
  Room append(size_t side, uint64_t count);

  std::vector<int32_t> tokens, targets, positions;
  std::vector<int32_t> spans;   ///< two for each token
  std::vector<int32_t> lengths; ///< one for each side
  SequenceImages images;
  /// For each token of a completion: its advantage, and its target's log-probability in sampling.
  std::vector<float> advantages, sampledLogProbabilities;

  /// A run of the arrays.
  struct Segment {
    uint32_t first, count;
  };
  /// Where there are pairs: each one's chosen sample, and then its rejected one.
  std::vector<Segment> segments;

private:
  uint64_t seqLength;
};

/// What one sequence or several hold.
struct SequenceSize {
  uint64_t tokens = 0, targets = 0;
  /// What the loss of pairs and routers' auxiliary losses are means over: pairs, or else sequences.
  uint64_t items = 1;
  /// The sum of the squares of the samples' lengths, which attention's work goes by.
  double squares = 0;

  void add(const SequenceSize &other) {
    *this = {tokens + other.tokens, targets + other.targets, items + other.items,
             squares + other.squares};
  }
  static SequenceSize ofSample(uint64_t tokens, uint64_t targets) {
    return {tokens, targets, 1, static_cast<double>(tokens) * static_cast<double>(tokens)};
  }
};

/// The sequences of one data set, in their stored order.
class SequenceSource {
public:
  virtual ~SequenceSource() = default;

  virtual uint64_t sequenceCount() const = 0;
  /// Adds to a cleared sequence, and allocates nothing.
  virtual void read(uint64_t number, Sequence &sequence) const = 0;
  virtual SequenceSize sizeOf(uint64_t number) const = 0;
  /// The items of the sequences before this one, which may be `sequenceCount`.
  virtual uint64_t itemsBefore(uint64_t number) const { return number; }
  /// How many first tokens it has in common with the sequence before, none of them with a target.
  virtual uint64_t sharedTokens(uint64_t /*number*/) const { return 0; }
  /// Identifies the content. Checkpoints compare this text.
  virtual const std::string &fingerprint() const = 0;
  /// Throws RunError if its files no longer hold that content.
  virtual void checkUnchanged() const {}
};

} // namespace lfc::runtime
