#include "runtime/support/Hash.h"

#include "runtime/support/File.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <vector>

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

void Hasher::add(const InputFile &file) {
  std::vector<std::byte> piece;
  for (uint64_t done = 0; done < file.size(); done += piece.size()) {
    piece.resize(std::min<uint64_t>(file.size() - done, 1 << 20));
    file.read(done, piece);
    add(piece);
  }
}

uint64_t Hasher::value() const { return XXH3_64bits_digest(&state->xxh); }

} // namespace lfc
