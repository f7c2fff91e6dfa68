// Says what a PEFT folder makes of each tensor of its base.

#pragma once

#include "runtime/weights/Safetensors.h"
#include "tools/lib/export/TensorNames.h"

#include <algorithm>
#include <functional>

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
  /// A stack is made of its matrices instead.
  std::shared_ptr<const runtime::ExpertStack> stack;
  std::vector<MergedTensor> matrices;

  bool isChanged() const {
    return roundsToNf4 || !newRows.empty() || change ||
           std::ranges::any_of(matrices, &MergedTensor::isChanged);
  }
};

using MergedTensors = std::map<std::string, MergedTensor>;

/// What the base's config no longer says rightly.
struct ConfigChanges {
  bool untiesHead = false;
  std::optional<int64_t> vocabulary;
};

/// `tensors` are those of the base of `model`, which has an adapter. Throws InputError.
ConfigChanges mergeAdapter(MergedTensors &tensors, const StoredModel &model, CompiledNames &names);

/// Hands `take` a merged tensor's values, a piece at a time.
void readMerged(const MergedTensor &tensor,
                const std::function<void(std::span<const float>)> &take);

} // namespace lfc::exporter
