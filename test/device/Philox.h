#pragma once

#include <array>
#include <cmath>
#include <cstdint>

namespace lfc::test {

inline std::array<uint32_t, 4> philox(std::array<uint32_t, 4> counter,
                                      std::array<uint32_t, 2> key) {
  for (int round = 0; round < 10; ++round) {
    uint64_t p = uint64_t{0xD2511F53} * counter[0], q = uint64_t{0xCD9E8D57} * counter[2];
    counter = {static_cast<uint32_t>(q >> 32) ^ counter[1] ^ key[0], static_cast<uint32_t>(q),
               static_cast<uint32_t>(p >> 32) ^ counter[3] ^ key[1], static_cast<uint32_t>(p)};
    key = {key[0] + 0x9E3779B9, key[1] + 0xBB67AE85};
  }
  return counter;
}

/// The number that the schema's `RandomState` gives to an element.
inline double uniform(uint64_t key, uint32_t step, uint64_t index) {
  auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
  auto words = philox({low(index / 4), low(index / 4 >> 32), step, 0}, {low(key), low(key >> 32)});
  return std::ldexp(words[index % 4] >> 8, -24);
}

} // namespace lfc::test
