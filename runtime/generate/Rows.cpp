#include "runtime/generate/Rows.h"

#include "runtime/support/Error.h"
#include "runtime/weights/TensorTable.h"

#include <algorithm>

namespace lfc::runtime {

CachedRows::CachedRows(const schema::Artifact &artifact, Stepper &stepper)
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
  gridPositions = inputs.bind<int32_t>("grid_positions", 3 * most);
  if (const schema::Vision *vision = artifact.vision()) {
    cellRows = inputs.bind<float>("cell_rows", most * vision->width());
    images.assign(cached.size(), {sequenceFormatOf(artifact).images, artifact.seq_length()});
    cells.resize(elementsOf(*findOutput(artifact, "cells")));
  }
  inputs.checkAllBound();
}

void CachedRows::setImages(std::span<const Tokens> prompts, std::span<const std::string> stored) {
  bool hasAny = false;
  Counts counts;
  for (size_t row = 0; row < images.size(); ++row) {
    bool has = row < stored.size() && !stored[row].empty(), had = images[row].cellTokens[0] >= 0;
    if (has || had) // the same tokens may stand for another image
      cached[row].clear();
    images[row].clear();
    if (has)
      images[row].add(std::as_bytes(std::span(stored[row])), prompts[row], 0);
    patches.set(row, images[row], counts);
    hasAny |= has;
  }
  if (!hasAny)
    return;
  stepper.run("encode", counts);
  stepper.download("cells", cells);
}

// A sequence that is long already keeps its cache from one new token to the next, as in
// transformers, though dynamic RoPE's frequencies drift meanwhile.
bool CachedRows::keepsFrequencies(size_t row, const Feed &feed) const {
  auto isLong = [&](size_t length) { return static_cast<float>(length) > lengthThreshold; };
  size_t length = cached[row].size();
  if (!isLong(length))
    return !isLong(feed.inputs.size());
  return feed.targets.empty() &&
         std::ranges::equal(cached[row], feed.inputs.first(feed.inputs.size() - 1));
}

std::vector<CachedRows::Result> CachedRows::advance(std::span<const Feed> feeds) {
  for (size_t row = 0; row < feeds.size(); ++row) {
    auto [inputs, targets] = feeds[row];
    if (inputs.empty())
      continue;
    auto reusable = inputs.first(inputs.size() - std::max<size_t>(1, targets.size()));
    auto stale = std::ranges::mismatch(cached[row], reusable).in1;
    bool startsAgain =
        (artifact.recurrent() && stale != cached[row].end()) || !keepsFrequencies(row, feeds[row]);
    cached[row].erase(startsAgain ? cached[row].begin() : stale, cached[row].end());
  }
  std::vector<Result> results(feeds.size());
  while (runChunk(feeds, results)) {
  }
  return results;
}

void CachedRows::placeToken(size_t row, const Feed &feed, size_t place) {
  size_t position = cached[row].size(), left = feed.inputs.size() - position;
  cached[row].push_back(feed.inputs[position]);
  supply(tokens, place, feed.inputs[position]);
  supply(positions, place, static_cast<int32_t>(position));
  supply(sequenceLengths, place, static_cast<int32_t>(feed.inputs.size()));
  supply(cachePlaces, place, static_cast<int32_t>(row * artifact.seq_length() + position));
  if (left <= feed.targets.size())
    supply(targets, place, feed.targets[feed.targets.size() - left]);
  if (images.empty())
    return;
  const RowImages &own = images[row];
  supply(gridPositions, 3 * place, std::span(own.gridPositions).subspan(3 * position, 3));
  int32_t cell = own.tokenCells[position];
  supply(tokenCells, place, cell);
  if (size_t size = artifact.vision()->width(); cell >= 0)
    supply(cellRows, place * size,
           std::span(cells).subspan((row * own.cellTokens.size() + cell) * size, size));
}

bool CachedRows::runChunk(std::span<const Feed> feeds, std::span<Result> results) {
  size_t chunk = artifact.chunk_length(), longest = 0, end = 0;
  bool scores = false;
  std::ranges::fill(runs, std::pair(0, 0));
  for (size_t row = 0; row < feeds.size(); ++row) {
    size_t left = feeds[row].inputs.empty() ? 0 : feeds[row].inputs.size() - cached[row].size();
    longest = std::max(longest, runs[row].second = std::min(left, chunk));
    scores |= left > 0 && left - runs[row].second < feeds[row].targets.size();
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
  for (size_t row = 0; row < runs.size(); ++row) {
    auto &[first, count] = runs[row];
    first = decodes ? row : end;
    end += count;
    supply(chunkStarts, row, static_cast<int32_t>(count > 0 ? cached[row].size() : 0));
    supply(chunkLengths, row, static_cast<int32_t>(count));
    supply(lastTokens, row, static_cast<int32_t>(count > 0 ? end - 1 : 0));
    for (size_t at = 0; at < count; ++at) {
      placeToken(row, feeds[row], first + at);
      supply(tokenPlaces, first + at, static_cast<int32_t>(row * chunk + at));
      supply(chunkTokens, row * chunk + at, static_cast<int32_t>(first + at));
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

void CachedRows::readResults(std::span<Result> results, bool scores) {
  stepper.download("logits", logits);
  if (!sequenceLengths.empty())
    stepper.download("length_threshold", std::span(&lengthThreshold, 1));
  if (scores) {
    stepper.download("log_probabilities", logProbabilities);
    stepper.download("shortfalls", shortfalls);
  }
  size_t vocabulary = artifact.model()->vocabulary();
  for (size_t row = 0; row < results.size(); ++row) {
    auto [first, count] = runs[row];
    if (count == 0)
      continue;
    auto own = std::span(logits).subspan(row * vocabulary, vocabulary);
    if (!allFinite(own))
      throw Shared<RunError>(
          "the model's logits are not finite; check its weights, or set precision=f32");
    results[row].logits.assign(own.begin(), own.end());
    for (size_t at = first; at < first + count && !targets.empty(); ++at)
      if (targets[at] >= 0) {
        results[row].logProbabilities.push_back(logProbabilities[at]);
        results[row].isGreedy &= shortfalls[at] == 0;
      }
  }
}

} // namespace lfc::runtime
