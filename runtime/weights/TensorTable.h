// The named tensors that move between safetensors files and the ranks' arenas.
//
// Each such move returns the tensors' fingerprint: the sum, modulo 2^64, of each tensor's XXH3-64
// over its f32 values, seeded with the XXH3-64 of its name. It does not depend on the tensors'
// order, on the layout, on the files, or on the type that they are stored in.

#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/weights/Safetensors.h"

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace lfc::runtime {

/// Values pass through buffers of this many, however large a tensor is.
constexpr uint64_t defaultPieceElements = 1 << 20;

/// The f32 tensors that one set of files holds, and what else such files may look like.
struct TensorTable {
  struct Entry {
    std::string name;
    Shape shape;
    /// It is shared among the ranks as this is.
    const schema::Parameter *parameter = nullptr;
    uint64_t shardOffset = 0; ///< in the arena
    std::vector<std::string> aliases;
  };

  const schema::Artifact *artifact = nullptr;
  std::string stem; ///< of the files' names
  std::vector<Entry> entries;
  std::string optionalPrefix;
  std::vector<std::string> ignoredSuffixes;

  uint64_t elementCount() const;
};

TensorTable masterWeights(const schema::Artifact &artifact);
/// Those of them that have optimizer state, which a router's correction bias does not.
TensorTable trainedWeights(const schema::Artifact &artifact);
/// Each is named PARAMETER.STATE, such as `lm_head.weight.exp_avg`.
TensorTable optimizerState(const schema::Artifact &artifact);

/// Gives each of `takers` a run of neighbours, all about equal in size. Returns each one's taker.
std::vector<int> shareOut(std::span<const uint64_t> sizes, int takers);

bool allFinite(std::span<const float> values);

} // namespace lfc::runtime
