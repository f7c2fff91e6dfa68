#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <limits>
#include <span>
#include <vector>

namespace lfc::runtime {

/// What a sequence is to go through.
struct Feed {
  /// None for a sequence that rests. Those that its cache has already are not computed again.
  std::span<const int32_t> inputs;
  /// The tokens that follow the last so many inputs, to be scored.
  std::span<const int32_t> targets;
  /// With the stream's seed and the step, this decides the next token's random numbers.
  int32_t draw = 0;
  /// Whether the cache is known to hold all inputs but the last, which spares comparing them.
  bool goesOn = false;

  /// The inputs that nothing is asked of.
  std::span<const int32_t> reusable() const {
    return inputs.first(inputs.size() - std::max<size_t>(1, targets.size()));
  }
};

/// The tokens that each sequence's cache holds, and what of them a feed can use.
class CacheContents : public std::vector<std::vector<int32_t>> {
public:
  CacheContents(const schema::Generation &generation, size_t replicas)
      : vector(generation.sequences() * replicas), generation(generation) {}

  /// Leaves each fed sequence the tokens that its feed can go on from.
  void rewindFor(std::span<const Feed> feeds);

  /// The target is to have the source's first `length` tokens. A source that `reads` must first
  /// take in all that is reusable of its feed.
  struct Share {
    size_t source, target, length;
    bool reads;
  };
  /// Among rewound sequences of the same replica. No source is a target.
  std::vector<Share> findShares(std::span<const Feed> feeds) const;

  /// The keys of a sequence that is longer than this depend on its length.
  float lengthThreshold = std::numeric_limits<float>::infinity();

private:
  /// Whether the keys in a sequence's cache still hold for this feed's length.
  bool keepsKeys(size_t sequence, const Feed &feed) const;

  const schema::Generation &generation;
};

} // namespace lfc::runtime
