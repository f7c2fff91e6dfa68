#pragma once

#include "models/ModelBuilder.h"
#include "models/blocks/Waves.h"

namespace lfc::models {

/// Rotary position embedding.
class Rotary {
public:
  /// `positions` are i32 [batch, sequence], one for each of the waves' sections. With none, all
  /// waves follow a token's place in its sample.
  Rotary(ModelBuilder &b, const Waves &waves, bool interleaved,
         llvm::ArrayRef<Tensor> positions = {});

  /// Rotates split heads, or as much of their front as there are waves for.
  Tensor operator()(Tensor x) const;
  /// Whether it pairs each element of the first half of such a head with one of the second.
  bool turnsHalves(int64_t headSize) const {
    return !interleaved && 2 * cosines.shape().back() == headSize;
  }
  /// Rotates the pairs that two tensors make, and joins those along their last dimension.
  Tensor turn(llvm::ArrayRef<Tensor> halves) const;

  double getScoreFactor() const { return scoreFactor; }

private:
  Tensor cosines, sines; ///< [sequence, waves], after the batch if rows differ
  bool interleaved;
  double scoreFactor;
};

} // namespace lfc::models
