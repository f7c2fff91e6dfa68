#include "runtime/data/Sequence.h"

#include <algorithm>

namespace lfc::runtime {

Sequence::Sequence(const SequenceFormat &format)
    : tokens(sideCount(format.objective) * format.seqLength), targets(tokens.size()),
      positions(tokens.size()), spans(2 * tokens.size()), lengths(sideCount(format.objective)),
      images(format.images, format.seqLength),
      advantages(format.longestPrompt > 0 ? format.seqLength : 0),
      sampledLogProbabilities(advantages.size()), seqLength(format.seqLength) {
  segments.reserve(2 * format.pairsPerSequence);
  clear();
}

void Sequence::clear() {
  std::ranges::fill(tokens, 0);
  std::ranges::fill(targets, -1);
  std::ranges::fill(positions, 0);
  std::ranges::fill(lengths, 0);
  std::ranges::fill(advantages, 0);
  std::ranges::fill(sampledLogProbabilities, 0);
  images.clear();
  segments.clear();
}

Sequence::Room Sequence::append(size_t side, uint64_t count) {
  int32_t begin = lengths[side], end = lengths[side] += static_cast<int32_t>(count);
  size_t first = side * seqLength + begin;
  for (size_t at = 0; at < count; ++at) {
    positions[first + at] = static_cast<int32_t>(at);
    spans[2 * (first + at)] = begin;
    spans[2 * (first + at) + 1] = end;
  }
  if (lengths.size() == 2)
    segments.push_back({static_cast<uint32_t>(first), static_cast<uint32_t>(count)});
  return {std::span(tokens).subspan(first, count), std::span(targets).subspan(first, count)};
}

} // namespace lfc::runtime
