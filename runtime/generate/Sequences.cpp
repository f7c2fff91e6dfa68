#include "runtime/generate/Sequences.h"

#include "runtime/support/Error.h"
#include "runtime/weights/TensorTable.h"

#include <algorithm>

namespace lfc::runtime {
namespace {

constexpr const char *prefix = "chunk.";

} // namespace

CachedSequences::CachedSequences(const schema::Artifact &artifact, Stepper &stepper, int rank)
    : artifact(artifact), stepper(stepper), own(artifact.generation()->sequences()),
      first(own * MeshPoint(artifact, rank).positionOver(*artifact.replica_axes())),
      chunk(artifact.generation()->chunk_length()),
      cached(*artifact.generation(), MeshPoint(artifact, rank).countOver(*artifact.replica_axes())),
      draws(3 * size()), logProbabilities(own * chunk), shortfalls(own * chunk),
      patches(artifact, stepper.inputs, /*second=*/false, prefix), runs(size()) {
  Inputs &inputs = stepper.inputs;
  auto bind = [&](const char *name, size_t count) {
    return inputs.bind<int32_t>(std::string(prefix) + name, count);
  };
  for (auto [input, name] : {std::pair(&tokens, "tokens"),
                             {&positions, "positions"},
                             {&sequenceLengths, "sequence_lengths"},
                             {&targets, "targets"},
                             {&cachePlaces, "cache_places"},
                             {&tokenPlaces, "token_places"},
                             {&sequenceTokens, "sequence_tokens"},
                             {&tokenCells, "token_cells"}})
    *input = bind(name, own * chunk);
  for (auto [input, name] : {std::pair(&starts, "starts"),
                             {&counts, "counts"},
                             {&lastTokens, "last_tokens"},
                             {&drawNumbers, "draws"},
                             {&sources, "sources"}})
    *input = bind(name, own);
  filled = bind("lengths", 1);
  temperature = inputs.bind<float>("chunk.temperature", 1);
  if (const schema::Vision *vision = artifact.vision()) {
    cellEmbeddings = inputs.bind<float>("chunk.cell_rows", own * chunk * vision->width());
    images.assign(size(), {imageFormatOf(artifact), artifact.seq_length()});
    gridPositions = bind("grid_positions", own * chunk * images[0].positionAxes());
    cells.resize(elementsOf(*findOutput(artifact, "cells")));
  }
  inputs.checkAllBound();
}

void CachedSequences::clear() {
  stepper.run("clear_cache");
  std::ranges::for_each(cached, &Tokens::clear);
}

void CachedSequences::setImages(std::span<const Tokens> prompts,
                                std::span<const std::string> stored) {
  bool hasAny = false;
  Counts used;
  for (size_t sequence = 0; sequence < images.size(); ++sequence) {
    bool has = sequence < stored.size() && !stored[sequence].empty(),
         had = images[sequence].cellTokens[0] >= 0;
    if (has || had) // the same tokens may stand for another image
      cached[sequence].clear();
    images[sequence].clear();
    if (has)
      images[sequence].add(std::as_bytes(std::span(stored[sequence])), prompts[sequence], 0);
    patches.set(sequence, images[sequence], used);
    hasAny |= has;
  }
  if (!hasAny)
    return;
  stepper.run("encode", used);
  stepper.download("cells", cells);
}

std::vector<CachedSequences::Result> CachedSequences::advance(std::span<const Feed> feeds,
                                                              const Drawing &drawing) {
  supply(temperature, 0, drawing.temperature);
  cached.rewindFor(feeds);
  // Equal tokens have other keys where they stand for images, or where keys go by the length.
  if (images.empty() && sequenceLengths.empty())
    shareStarts(feeds, drawing);
  std::vector<Result> results(feeds.size());
  while (runChunk(feeds, drawing, results)) {
  }
  return results;
}

void CachedSequences::shareStarts(std::span<const Feed> feeds, const Drawing &drawing) {
  const std::vector<CacheContents::Share> shares = cached.findShares(feeds);
  if (shares.empty())
    return;
  std::vector<Feed> reading(feeds.size());
  for (const CacheContents::Share &share : shares)
    if (share.reads)
      reading[share.source].inputs = feeds[share.source].reusable();
  while (runChunk(reading, drawing, {})) {
  }
  while (true) {
    for (std::span input : {starts, counts, sources})
      std::ranges::fill(input, 0);
    bool copies = false;
    for (auto [source, target, length, reads] : shares) {
      const size_t start = cached[target].size(), count = std::min(chunk, length - start);
      std::ranges::copy(std::span(cached[source]).subspan(start, count),
                        std::back_inserter(cached[target]));
      copies |= count > 0;
      if (target / own != first / own)
        continue;
      supply(starts, target - first, static_cast<int32_t>(start));
      supply(counts, target - first, static_cast<int32_t>(count));
      supply(sources, target - first, static_cast<int32_t>(source - first));
    }
    if (!copies)
      return;
    stepper.run("copy_cache");
  }
}

void CachedSequences::placeToken(size_t sequence, const Feed &feed, size_t position, size_t place) {
  supply(tokens, place, feed.inputs[position]);
  supply(positions, place, static_cast<int32_t>(position));
  supply(sequenceLengths, place, static_cast<int32_t>(feed.inputs.size()));
  supply(cachePlaces, place, static_cast<int32_t>(sequence * artifact.seq_length() + position));
  if (size_t left = feed.inputs.size() - position; left <= feed.targets.size())
    supply(targets, place, feed.targets[feed.targets.size() - left]);
  if (images.empty())
    return;
  const SequenceImages &theirs = images[sequence];
  size_t axes = theirs.positionAxes();
  supply(gridPositions, axes * place,
         std::span(theirs.gridPositions).subspan(axes * position, axes));
  int32_t cell = theirs.tokenCells[position];
  supply(tokenCells, place, cell);
  if (size_t size = artifact.vision()->width(); cell >= 0)
    supply(cellEmbeddings, place * size,
           std::span(cells).subspan((sequence * theirs.cellTokens.size() + cell) * size, size));
}

size_t CachedSequences::placeChunk(std::span<const Feed> feeds, size_t width) {
  // Padding takes position 0, which is always there, and is neither stored nor seen.
  auto reset = [&](std::span<int32_t> input, int32_t value) {
    std::ranges::fill(input.first(input.size() / chunk * width), value);
  };
  for (std::span input :
       {tokens, positions, sequenceLengths, tokenPlaces, sequenceTokens, gridPositions})
    reset(input, 0);
  for (std::span input : {targets, cachePlaces, tokenCells})
    reset(input, -1);
  size_t end = 0;
  for (size_t sequence = 0; sequence < own; ++sequence) {
    auto &[place, count] = runs[first + sequence];
    place = width == 1 ? sequence : end;
    end = place + count;
    const size_t start = count > 0 ? cached[first + sequence].size() : 0;
    supply(starts, sequence, static_cast<int32_t>(start));
    supply(counts, sequence, static_cast<int32_t>(count));
    supply(lastTokens, sequence, static_cast<int32_t>(count > 0 ? end - 1 : 0));
    supply(drawNumbers, sequence, count > 0 ? feeds[first + sequence].draw : 0);
    for (size_t at = 0; at < count; ++at) {
      placeToken(sequence, feeds[first + sequence], start + at, place + at);
      supply(tokenPlaces, place + at, static_cast<int32_t>(sequence * width + at));
      supply(sequenceTokens, sequence * width + at, static_cast<int32_t>(place + at));
    }
  }
  supply(filled, 0, static_cast<int32_t>(end));
  return end;
}

bool CachedSequences::runChunk(std::span<const Feed> feeds, const Drawing &drawing,
                               std::span<Result> results) {
  size_t longest = 0;
  bool scores = false;
  std::ranges::fill(runs, std::pair(0, 0));
  for (size_t sequence = 0; sequence < feeds.size(); ++sequence) {
    const Feed &feed = feeds[sequence];
    size_t left = feed.inputs.empty() ? 0 : feed.inputs.size() - cached[sequence].size();
    longest = std::max(longest, runs[sequence].second = std::min(left, chunk));
    scores |= left > 0 && left - runs[sequence].second < feed.targets.size();
  }
  if (longest == 0)
    return false;
  const bool decodes = longest == 1 && !scores;
  const size_t used = placeChunk(feeds, decodes ? 1 : chunk);
  stepper.run(decodes  ? "decode"
              : scores ? "score"
                       : "prefill",
              {.tokens = roundCount(used, own * chunk, *artifact.batching())}, drawing.step);
  for (size_t sequence = 0; sequence < feeds.size(); ++sequence)
    if (size_t count = runs[sequence].second; count > 0)
      std::ranges::copy(feeds[sequence].inputs.subspan(cached[sequence].size(), count),
                        std::back_inserter(cached[sequence]));
  if (!sequenceLengths.empty())
    stepper.download("length_threshold", std::span(&cached.lengthThreshold, 1));
  if (!results.empty())
    readResults(feeds, drawing, results, scores);
  return true;
}

void CachedSequences::readResults(std::span<const Feed> feeds, const Drawing &drawing,
                                  std::span<Result> results, bool scores) {
  const bool rewards = findOutput(artifact, "rewards") != nullptr;
  const size_t vocabulary = artifact.model()->vocabulary();
  stepper.download(rewards ? "rewards" : "draws",
                   std::span(draws).first((rewards ? 1 : 3) * size()));
  if (drawing.keepsLogits) {
    logits.resize(size() * vocabulary);
    stepper.download("logits", logits);
  }
  if (scores) {
    stepper.download("log_probabilities", logProbabilities);
    stepper.download("shortfalls", shortfalls);
  }
  for (size_t sequence = 0; sequence < results.size(); ++sequence) {
    auto [place, count] = runs[sequence];
    Result &result = results[sequence];
    for (size_t at = place; scores && at < place + count; ++at)
      if (targets[at] >= 0) {
        result.logProbabilities.push_back(logProbabilities[at]);
        result.isGreedy &= shortfalls[at] == 0;
      }
    if (count == 0 || cached[sequence].size() < feeds[sequence].inputs.size())
      continue;
    const float *drawn = &draws[sequence / own * 3 * own + sequence % own];
    if (rewards)
      result.reward = draws[sequence];
    else
      std::tie(result.logProbability, result.entropy) = std::pair(drawn[own], drawn[2 * own]);
    if (!allFinite(std::array{result.reward, result.logProbability, result.entropy}))
      throw Shared<RunError>(
          "the model's logits are not finite; check its weights, or set precision=f32");
    result.token = rewards ? 0 : static_cast<int32_t>(*drawn);
    if (drawing.keepsLogits)
      result.logits.assign(&logits[sequence * vocabulary],
                           &logits[sequence * vocabulary] + vocabulary);
  }
}

} // namespace lfc::runtime
