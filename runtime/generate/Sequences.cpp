#include "runtime/generate/Sequences.h"

#include "runtime/support/Error.h"
#include "runtime/weights/TensorTable.h"

#include <algorithm>

namespace lfc::runtime {

CachedSequences::CachedSequences(const schema::Artifact &artifact, Stepper &stepper)
    : artifact(artifact), stepper(stepper), cached(artifact.micro_batch_size()),
      logits(cached.size() * artifact.model()->vocabulary()),
      logProbabilities(cached.size() * artifact.chunk_length()),
      shortfalls(logProbabilities.size()), patches(artifact, stepper.inputs), runs(cached.size()) {
  Inputs &inputs = stepper.inputs;
  size_t most = logProbabilities.size();
  for (auto [input, name] : {std::pair(&tokens, "tokens"),
                             {&positions, "positions"},
                             {&sequenceLengths, "sequence_lengths"},
                             {&targets, "targets"},
                             {&cachePlaces, "cache_places"},
                             {&tokenPlaces, "token_places"},
                             {&chunkTokens, "chunk_tokens"},
                             {&tokenCells, "token_cells"}})
    *input = inputs.bind<int32_t>(name, most);
  for (auto [input, name] : {std::pair(&chunkStarts, "chunk_starts"),
                             {&chunkLengths, "chunk_lengths"},
                             {&lastTokens, "last_tokens"}})
    *input = inputs.bind<int32_t>(name, cached.size());
  filled = inputs.bind<int32_t>("lengths", 1);
  if (const schema::Vision *vision = artifact.vision()) {
    cellEmbeddings = inputs.bind<float>("cell_rows", most * vision->width());
    images.assign(cached.size(), {imageFormatOf(artifact), artifact.seq_length()});
    gridPositions = inputs.bind<int32_t>("grid_positions", most * images[0].positionAxes());
    cells.resize(elementsOf(*findOutput(artifact, "cells")));
  }
  inputs.checkAllBound();
}

void CachedSequences::setImages(std::span<const Tokens> prompts,
                                std::span<const std::string> stored) {
  bool hasAny = false;
  Counts counts;
  for (size_t sequence = 0; sequence < images.size(); ++sequence) {
    bool has = sequence < stored.size() && !stored[sequence].empty(),
         had = images[sequence].cellTokens[0] >= 0;
    if (has || had) // the same tokens may stand for another image
      cached[sequence].clear();
    images[sequence].clear();
    if (has)
      images[sequence].add(std::as_bytes(std::span(stored[sequence])), prompts[sequence], 0);
    patches.set(sequence, images[sequence], counts);
    hasAny |= has;
  }
  if (!hasAny)
    return;
  stepper.run("encode", counts);
  stepper.download("cells", cells);
}

// A sequence that is long already keeps its KV cache from one new token to the next, as in
// transformers, though its keys were computed for a shorter one.
bool CachedSequences::keepsCache(size_t sequence, const Feed &feed) const {
  auto isLong = [&](size_t length) { return static_cast<float>(length) > lengthThreshold; };
  size_t length = cached[sequence].size();
  if (!isLong(length))
    return !isLong(feed.inputs.size());
  return feed.targets.empty() &&
         std::ranges::equal(cached[sequence], feed.inputs.first(feed.inputs.size() - 1));
}

std::vector<CachedSequences::Result> CachedSequences::advance(std::span<const Feed> feeds) {
  for (size_t sequence = 0; sequence < feeds.size(); ++sequence) {
    auto [inputs, targets] = feeds[sequence];
    if (inputs.empty())
      continue;
    auto reusable = inputs.first(inputs.size() - std::max<size_t>(1, targets.size()));
    auto stale = std::ranges::mismatch(cached[sequence], reusable).in1;
    bool startsAgain = (artifact.recurrent() && stale != cached[sequence].end()) ||
                       !keepsCache(sequence, feeds[sequence]);
    cached[sequence].erase(startsAgain ? cached[sequence].begin() : stale, cached[sequence].end());
  }
  std::vector<Result> results(feeds.size());
  while (runChunk(feeds, results)) {
  }
  return results;
}

void CachedSequences::placeToken(size_t sequence, const Feed &feed, size_t place) {
  size_t position = cached[sequence].size(), left = feed.inputs.size() - position;
  cached[sequence].push_back(feed.inputs[position]);
  supply(tokens, place, feed.inputs[position]);
  supply(positions, place, static_cast<int32_t>(position));
  supply(sequenceLengths, place, static_cast<int32_t>(feed.inputs.size()));
  supply(cachePlaces, place, static_cast<int32_t>(sequence * artifact.seq_length() + position));
  if (left <= feed.targets.size())
    supply(targets, place, feed.targets[feed.targets.size() - left]);
  if (images.empty())
    return;
  const SequenceImages &own = images[sequence];
  size_t axes = own.positionAxes();
  supply(gridPositions, axes * place, std::span(own.gridPositions).subspan(axes * position, axes));
  int32_t cell = own.tokenCells[position];
  supply(tokenCells, place, cell);
  if (size_t size = artifact.vision()->width(); cell >= 0)
    supply(cellEmbeddings, place * size,
           std::span(cells).subspan((sequence * own.cellTokens.size() + cell) * size, size));
}

bool CachedSequences::runChunk(std::span<const Feed> feeds, std::span<Result> results) {
  size_t chunk = artifact.chunk_length(), longest = 0, end = 0;
  bool scores = false;
  std::ranges::fill(runs, std::pair(0, 0));
  for (size_t sequence = 0; sequence < feeds.size(); ++sequence) {
    size_t left = feeds[sequence].inputs.empty()
                      ? 0
                      : feeds[sequence].inputs.size() - cached[sequence].size();
    longest = std::max(longest, runs[sequence].second = std::min(left, chunk));
    scores |= left > 0 && left - runs[sequence].second < feeds[sequence].targets.size();
  }
  if (longest == 0)
    return false;
  bool decodes = longest == 1 && !scores;

  // Padding takes position 0, which is always there, and is neither stored nor seen.
  for (std::span input :
       {tokens, positions, sequenceLengths, tokenPlaces, chunkTokens, gridPositions})
    std::ranges::fill(input, 0);
  for (std::span input : {targets, cachePlaces, tokenCells})
    std::ranges::fill(input, -1);
  for (size_t sequence = 0; sequence < runs.size(); ++sequence) {
    auto &[first, count] = runs[sequence];
    first = decodes ? sequence : end;
    end += count;
    supply(chunkStarts, sequence, static_cast<int32_t>(count > 0 ? cached[sequence].size() : 0));
    supply(chunkLengths, sequence, static_cast<int32_t>(count));
    supply(lastTokens, sequence, static_cast<int32_t>(count > 0 ? end - 1 : 0));
    for (size_t at = 0; at < count; ++at) {
      placeToken(sequence, feeds[sequence], first + at);
      supply(tokenPlaces, first + at, static_cast<int32_t>(sequence * chunk + at));
      supply(chunkTokens, sequence * chunk + at, static_cast<int32_t>(first + at));
    }
  }
  supply(filled, 0, static_cast<int32_t>(end));
  stepper.run(decodes  ? "decode"
              : scores ? "score"
                       : "prefill",
              {.tokens = roundCount(end, runs.size() * chunk, *artifact.batching())});
  readResults(results, scores);
  return true;
}

void CachedSequences::readResults(std::span<Result> results, bool scores) {
  stepper.download("logits", logits);
  if (!sequenceLengths.empty())
    stepper.download("length_threshold", std::span(&lengthThreshold, 1));
  if (scores) {
    stepper.download("log_probabilities", logProbabilities);
    stepper.download("shortfalls", shortfalls);
  }
  size_t vocabulary = artifact.model()->vocabulary();
  for (size_t sequence = 0; sequence < results.size(); ++sequence) {
    auto [first, count] = runs[sequence];
    if (count == 0)
      continue;
    auto own = std::span(logits).subspan(sequence * vocabulary, vocabulary);
    if (!allFinite(own))
      throw Shared<RunError>(
          "the model's logits are not finite; check its weights, or set precision=f32");
    results[sequence].logits.assign(own.begin(), own.end());
    for (size_t at = first; at < first + count && !targets.empty(); ++at)
      if (targets[at] >= 0) {
        results[sequence].logProbabilities.push_back(logProbabilities[at]);
        results[sequence].isGreedy &= shortfalls[at] == 0;
      }
  }
}

} // namespace lfc::runtime
