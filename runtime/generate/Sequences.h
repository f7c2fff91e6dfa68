#pragma once

#include "runtime/train/Stepper.h"

#include <limits>

namespace lfc::runtime {

/// The sequences of a program that generates, and what its KV cache holds of each. All ranks make
/// the same calls, and get the same results.
class CachedSequences {
public:
  using Tokens = std::vector<int32_t>;

  struct Feed {
    /// None for a sequence that rests. Those that the cache has already are not computed again.
    std::span<const int32_t> inputs;
    /// The tokens that follow the last so many inputs, to be scored.
    std::span<const int32_t> targets;
  };

  struct Result {
    std::vector<float> logits; ///< after the last input
    std::vector<float> logProbabilities;
    bool isGreedy = true; ///< whether each target was the likeliest token
  };

  CachedSequences(const schema::Artifact &artifact, Stepper &stepper);

  /// Says which checked images the first sequences' prompts have. The other sequences have none.
  void setImages(std::span<const Tokens> prompts, std::span<const std::string> stored);

  /// Takes a feed for each of the first sequences.
  std::vector<Result> advance(std::span<const Feed> feeds);

private:
  /// Whether the keys in a sequence's KV cache still hold for this feed's length.
  bool keepsCache(size_t sequence, const Feed &feed) const;
  /// Runs one chunk of each sequence that has inputs left. False if none has.
  bool runChunk(std::span<const Feed> feeds, std::span<Result> results);
  /// Puts a sequence's next token at a place in the inputs, and in the cache.
  void placeToken(size_t sequence, const Feed &feed, size_t place);
  void readResults(std::span<Result> results, bool scores);

  const schema::Artifact &artifact;
  Stepper &stepper;
  std::vector<Tokens> cached;
  /// The keys of a sequence that is longer than this depend on its length. The program reports it.
  float lengthThreshold = std::numeric_limits<float>::infinity();
  std::vector<float> logits, logProbabilities, shortfalls;
  /// For each sequence, or none if the program takes no images.
  std::vector<SequenceImages> images;
  std::vector<float> cells;
  PatchInputs patches;
  /// For each token of a chunk, and for each sequence, as docs/formats.md lists them.
  std::span<int32_t> tokens, positions, targets, cachePlaces, tokenPlaces, chunkTokens;
  std::span<int32_t> tokenCells, gridPositions, sequenceLengths;
  std::span<float> cellEmbeddings;
  std::span<int32_t> filled, chunkStarts, chunkLengths, lastTokens;
  /// Where each sequence's tokens begin among the inputs, and how many it has.
  std::vector<std::pair<size_t, size_t>> runs;
};

} // namespace lfc::runtime
