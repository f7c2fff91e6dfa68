// A checkpoint keeps only a position in the data, so what these functions return must never change.

#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace lfc::runtime {

/// Output `index` of the SplitMix64 generator that starts at `key`.
constexpr uint64_t splitMix(uint64_t key, uint64_t index) {
  uint64_t bits = key + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

/// Where the shuffle of [0, size) that `key` selects sends `index`, without a table.
///
/// A Feistel network permutes a power of four that holds the range. Applying it again until the
/// value falls inside the range permutes the range itself; it ends, since the cycle has `index`.
constexpr uint64_t permute(uint64_t index, uint64_t size, uint64_t key) {
  constexpr uint64_t rounds = 8;
  // Very narrow halves would mix poorly.
  unsigned half = std::max(3U, (static_cast<unsigned>(std::bit_width(size - 1)) + 1) / 2);
  uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    for (uint64_t round = 0; round < rounds; ++round) {
      uint64_t low = index & mask;
      index = low << half | ((index >> half) ^ (splitMix(splitMix(key, round), low) & mask));
    }
  } while (index >= size);
  return index;
}

} // namespace lfc::runtime
