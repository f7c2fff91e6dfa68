#pragma once

#include "runtime/device/gpu/check/Image.h"

namespace lfc::runtime::gpu {

/// A library draws its own mask for attention's dropout. This reads the mask off its forward pass,
/// and computes what both passes must then give.
class DropoutMask {
public:
  using Compute = std::function<Image(const Image &)>;

  /// `task` is a small case's, and must outlive this. `library` runs it.
  DropoutMask(const schema::TaskT &task, const Image &start, const Compute &library);

  /// Of the probabilities that are large enough to tell.
  double droppedShare() const { return counted == 0 ? forward.dropout : dropped / counted; }
  /// Whether chance could have made it so.
  bool dropsItsShare() const;

  /// The arena after the task.
  const Image &expected() const { return end; }

private:
  void computeOutput();
  void computeGradients(const schema::AttentionGradT &gradient);
  /// Calls `take(first score, query vector, first key vector)` for each query of each head, with
  /// vectors counted through their tensors. A head's keys are `kvHeads` vectors apart.
  void forEachQuery(const std::function<void(int64_t, int64_t, int64_t)> &take) const;

  const schema::AttentionT &forward;
  int64_t keys, kvHeads, size, valueSize;
  /// Without dropout and with it, as [batch, queries, heads, keys].
  std::vector<float> probabilities, kept;
  double counted = 0, dropped = 0;
  Image end;
};

} // namespace lfc::runtime::gpu
