#pragma once

#include "runtime/generate/CacheContents.h"
#include "runtime/step/Stepper.h"

namespace lfc::runtime {

/// Advances the sequences of a program that generates. Those of all replicas are numbered together,
/// and go in step. All ranks make the same calls, and get the same results.
class CachedSequences {
public:
  using Tokens = std::vector<int32_t>;

  struct Drawing {
    float temperature = 0; ///< 0 takes the likeliest token
    uint32_t step = 0;
    bool keepsLogits = false;
  };

  /// What follows a feed's last input.
  struct Result {
    int32_t token = 0;
    /// Of the softmax of the logits over the temperature.
    float logProbability = 0, entropy = 0;
    std::vector<float> logits;
    float reward = 0; ///< all that a reward model gives
    /// Of the feed's targets.
    std::vector<float> logProbabilities;
    bool isGreedy = true; ///< whether each target was the likeliest token
  };

  CachedSequences(const schema::Artifact &artifact, Stepper &stepper, int rank);

  size_t size() const { return cached.size(); }
  size_t replicas() const { return size() / own; }

  /// Must follow a step of training, whose activations have overwritten the caches.
  void clear();
  /// Says which checked images the first sequences' prompts have. The other sequences have none.
  void setImages(std::span<const Tokens> prompts, std::span<const std::string> stored);

  /// Takes a feed for each of the first sequences.
  std::vector<Result> advance(std::span<const Feed> feeds, const Drawing &drawing);

private:
  /// Gives a feed the start that it has in common with another sequence, so that it is read once.
  void shareStarts(std::span<const Feed> feeds, const Drawing &drawing);
  /// Runs one chunk of each sequence that has inputs left. False if none has.
  bool runChunk(std::span<const Feed> feeds, const Drawing &drawing, std::span<Result> results);
  /// Fills the inputs from the `runs` of this rank's replica, and returns the tokens that they
  /// span.
  size_t placeChunk(std::span<const Feed> feeds, size_t width);
  void placeToken(size_t sequence, const Feed &feed, size_t position, size_t place);
  void readResults(std::span<const Feed> feeds, const Drawing &drawing, std::span<Result> results,
                   bool scores);

  const schema::Artifact &artifact;
  Stepper &stepper;
  /// How many sequences a replica has, the first of this rank's, and the most tokens of a chunk.
  const size_t own, first, chunk;
  CacheContents cached;
  std::vector<float> draws, logits, logProbabilities, shortfalls;
  /// For each sequence, or none if the program takes no images.
  std::vector<SequenceImages> images;
  std::vector<float> cells;
  PatchInputs patches;
  /// For each token of a chunk, and for each sequence, as docs/formats.md lists them.
  std::span<int32_t> tokens, positions, targets, cachePlaces, tokenPlaces, sequenceTokens;
  std::span<int32_t> tokenCells, gridPositions, sequenceLengths;
  std::span<float> cellEmbeddings, temperature;
  std::span<int32_t> filled, starts, counts, lastTokens, drawNumbers, sources;
  /// Where each sequence's tokens begin among its replica's inputs, and how many it has.
  std::vector<std::pair<size_t, size_t>> runs;
};

} // namespace lfc::runtime
