// A set of tensors is STEM.safetensors, or the shards that STEM.safetensors.index.json lists.
// Values pass through a buffer of a few megabytes, however large a tensor is.

#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace lfc::runtime {

using Shape = std::vector<int64_t>;

struct StoredTensor {
  std::filesystem::path file;
  std::string type; ///< as the file has it: `F32`, `BF16`, `BOOL`
  Shape shape;
  uint64_t offset = 0; ///< from the start of the file
  uint64_t bytes = 0;

  /// Whether it is f32, f16 or bf16, which `readTensor` needs.
  bool isFloat() const;
};

using StoredTensors = std::map<std::string, StoredTensor>;

bool hasSafetensors(const std::filesystem::path &folder, const std::string &stem);

/// Reads and checks the headers. Throws InputError.
StoredTensors listSafetensors(const std::filesystem::path &folder, const std::string &stem);

/// Hands over the values as f32, in order, in pieces that begin at element `first`.
void readTensor(const StoredTensor &tensor,
                const std::function<void(uint64_t first, std::span<const float> values)> &take);

struct NamedShape {
  std::string name;
  Shape shape;
};

/// Fills `values` with those of `tensors[index]` from element `first` on.
using TensorSource = std::function<void(size_t index, uint64_t first, std::span<float> values)>;

constexpr uint64_t defaultShardBytes = 5'000'000'000;

/// Writes f32 tensors to new files and syncs them, asking `source` for all values in order.
/// A shard passes `shardBytes` only if a single tensor does.
void writeSafetensors(const std::filesystem::path &folder, const std::string &stem,
                      std::span<const NamedShape> tensors, const TensorSource &source,
                      uint64_t shardBytes = defaultShardBytes);

uint64_t elementCount(const Shape &shape);

} // namespace lfc::runtime
