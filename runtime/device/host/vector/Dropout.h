// Attention's dropout mask, as `RandomState` in the artifact's schema defines it.

#pragma once

#include "runtime/device/host/vector/Vector.h"

namespace lfc::runtime::host {

/// Philox4x32-10 in each lane, in place.
static inline void philox(Words *counter, uint64_t key) {
  auto key0 = static_cast<uint32_t>(key), key1 = static_cast<uint32_t>(key >> 32);
  Words c0 = counter[0], c1 = counter[1], c2 = counter[2], c3 = counter[3];
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    DoubleWords p = __builtin_convertvector(c0, DoubleWords) * 0xD2511F53;
    DoubleWords q = __builtin_convertvector(c2, DoubleWords) * 0xCD9E8D57;
    c0 = __builtin_convertvector(q >> 32, Words) ^ c1 ^ key0;
    c1 = __builtin_convertvector(q, Words);
    c2 = __builtin_convertvector(p >> 32, Words) ^ c3 ^ key1;
    c3 = __builtin_convertvector(p, Words);
  }
  counter[0] = c0, counter[1] = c1, counter[2] = c2, counter[3] = c3;
}

static inline void drawDropout(const DropoutBlock &dropout, int64_t keys, int64_t queries,
                               float *keep) {
  Floats kept = splat(1 / (1 - dropout.share));
  for (int64_t query = 0; query < queries; query += lanes) {
    DoubleWords indices;
    __builtin_memcpy(&indices, dropout.firstIndices + query, sizeof indices);
    // A counter serves four keys, and a query's first key may be any of the four.
    Words skipped = __builtin_convertvector(indices % 4, Words);
    Words words[blockKeys + 4];
    for (int64_t first = 0; first < keys + 3; first += 4) {
      DoubleWords counter = (indices + first) / 4;
      words[first] = __builtin_convertvector(counter, Words);
      words[first + 1] = __builtin_convertvector(counter >> 32, Words);
      words[first + 2] = Words{} + dropout.step;
      words[first + 3] = Words{};
      philox(words + first, dropout.key);
    }
    for (int64_t key = 0; key < keys; ++key) {
      Words word = skipped < 2 ? (skipped == 0 ? words[key] : words[key + 1])
                               : (skipped == 2 ? words[key + 2] : words[key + 3]);
      Floats uniform =
          __builtin_convertvector(__builtin_bit_cast(Ints, word >> 8), Floats) * 0x1p-24F;
      store(keep + key * blockQueries + query, uniform < dropout.share ? Floats{} : kept);
    }
  }
}

} // namespace lfc::runtime::host
