#pragma once

#include "runtime/train/Stepper.h"

#include <limits>

namespace lfc::runtime {

/// The rows of a program that generates, and what its cache holds of each. All ranks make the same
/// calls, and get the same results.
class CachedRows {
public:
  using Tokens = std::vector<int32_t>;

  struct Feed {
    /// None for a row that rests. Those that the cache has already are not computed again.
    std::span<const int32_t> inputs;
    /// The tokens that follow the last so many inputs, to be scored.
    std::span<const int32_t> targets;
  };

  struct Result {
    std::vector<float> logits; ///< after the last input
    std::vector<float> logProbabilities;
    bool isGreedy = true; ///< whether each target was the likeliest token
  };

  CachedRows(const schema::Artifact &artifact, Stepper &stepper);

  /// Says which checked images the first rows' prompts have. The other rows have none.
  void setImages(std::span<const Tokens> prompts, std::span<const std::string> stored);

  /// Takes a feed for each of the first rows.
  std::vector<Result> advance(std::span<const Feed> feeds);

private:
  /// Whether the keys in a row's cache were rotated as this feed's will be.
  bool keepsFrequencies(size_t row, const Feed &feed) const;
  /// Runs one chunk of each row that has inputs left. False if none has.
  bool runChunk(std::span<const Feed> feeds, std::span<Result> results);
  /// Puts a row's next token at a place in the inputs, and in the cache.
  void placeToken(size_t row, const Feed &feed, size_t place);
  void readResults(std::span<Result> results, bool scores);

  const schema::Artifact &artifact;
  Stepper &stepper;
  std::vector<Tokens> cached;
  /// RoPE's frequencies follow the length of a sequence that is longer than this.
  float lengthThreshold = std::numeric_limits<float>::infinity();
  std::vector<float> logits, logProbabilities, shortfalls;
  /// For each row, or none if the program takes no images.
  std::vector<RowImages> images;
  std::vector<float> cells;
  PatchInputs patches;
  /// For each token of a chunk, and for each row, as docs/formats.md lists them.
  std::span<int32_t> tokens, positions, targets, cachePlaces, tokenPlaces, chunkTokens;
  std::span<int32_t> tokenCells, gridPositions, sequenceLengths;
  std::span<float> cellRows;
  std::span<int32_t> filled, chunkStarts, chunkLengths, lastTokens;
  /// Where each row's tokens begin among the inputs, and how many it has.
  std::vector<std::pair<size_t, size_t>> runs;
};

} // namespace lfc::runtime
