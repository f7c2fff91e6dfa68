#include "runtime/support/Hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace lfc {

uint64_t hashBytes(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

struct Hasher::State {
  XXH3_state_t xxh{};
};

Hasher::Hasher(uint64_t seed) : state(std::make_unique<State>()) {
  XXH3_64bits_reset_withSeed(&state->xxh, seed);
}

Hasher::~Hasher() = default;

void Hasher::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(&state->xxh, bytes.data(), bytes.size());
}

uint64_t Hasher::value() const { return XXH3_64bits_digest(&state->xxh); }

} // namespace lfc
