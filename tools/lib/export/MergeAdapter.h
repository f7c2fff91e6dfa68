// Says what a PEFT folder makes of each tensor of its base.

#pragma once

#include "runtime/weights/Safetensors.h"
#include "tools/lib/export/TensorNames.h"

#include <optional>

namespace lfc::exporter {

/// scale x B x A. Fused experts share one pair: A is [experts, rank, in], and B [out, rank,
/// experts].
struct LowRankChange {
  std::shared_ptr<const std::vector<float>> a, b;
  uint64_t rank = 0;
  double scale = 1;
  bool isTransposed = false; ///< whether the matrix is [in, out]
  uint64_t expert = 0, experts = 1;
  uint64_t firstRow = 0; ///< of the matrix in the change, which gate and up share
};

/// A stored tensor, and what happens to it, in this order.
struct MergedTensor {
  runtime::StoredTensor stored;
  bool roundsToNf4 = false;
  std::map<uint64_t, std::vector<float>> newRows;
  std::optional<LowRankChange> change;
};

using MergedTensors = std::map<std::string, MergedTensor>;

/// What the base's config no longer says rightly.
struct ConfigChanges {
  bool untiesHead = false;
  std::optional<int64_t> vocabulary;
};

/// `tensors` are those of the model's base. Throws InputError.
ConfigChanges mergeAdapter(MergedTensors &tensors, const StoredModel &model,
                           const std::filesystem::path &adapter, CompiledNames &names);

/// Reads a merged tensor's values.
class MergedReader {
public:
  /// The tensor must outlive the reader.
  explicit MergedReader(const MergedTensor &tensor);

  /// A read starts at a multiple of this, and ends at one or at the tensor's end.
  uint64_t granule() const;
  void read(uint64_t first, std::span<float> values);

private:
  void addChange(const LowRankChange &change, uint64_t row, std::span<float> values);

  const MergedTensor &tensor;
  runtime::TensorReader reader;
  uint64_t columns = 1;
  std::vector<float> right, sums; ///< [rank, columns] and [columns]
};

} // namespace lfc::exporter
