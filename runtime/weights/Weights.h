// Moves named tensors between safetensors files and a device's arena.
//
// Each transfer returns the tensors' fingerprint: the sum, modulo 2^64, of each tensor's XXH3-64
// over its f32 values, seeded with the XXH3-64 of its name. It does not depend on the tensors'
// order, on sharding, or on the type that they are stored in.

#pragma once

#include "runtime/device/Device.h"
#include "runtime/weights/Safetensors.h"

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace lfc::runtime {

/// The dense f32 tensors that one set of files holds, and what else such files may look like.
struct TensorTable {
  struct Entry {
    std::string name;
    Shape shape;
    uint64_t offset = 0; ///< in the arena
    std::vector<std::string> aliases;
  };

  std::string stem; ///< of the files' names
  std::vector<Entry> entries;
  std::string optionalPrefix;
  std::vector<std::string> ignoredSuffixes;

  uint64_t elementCount() const;
};

TensorTable masterWeights(const schema::Artifact &artifact);
/// Each is named PARAMETER.STATE, such as `lm_head.weight.exp_avg`.
TensorTable optimizerState(const schema::Artifact &artifact);

/// A folder's files, matched with a table.
class TensorFiles {
public:
  /// Reads only headers. Throws InputError for a missing, misshapen or unexpected tensor.
  TensorFiles(const std::filesystem::path &folder, const TensorTable &table);

  /// Reads every value, and uploads it if there is a device. Throws InputError for one that is not
  /// finite, and for copies of a tied tensor that differ.
  uint64_t read(Device *device) const;

private:
  struct Match {
    TensorTable::Entry entry;
    StoredTensors copies;
  };

  std::vector<Match> matches;
};

/// Throws RunError rather than write a value that is not finite.
uint64_t saveTensors(const std::filesystem::path &folder, const TensorTable &table, Device &device);

} // namespace lfc::runtime
