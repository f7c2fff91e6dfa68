#pragma once

#include "models/ModelBuilder.h"
#include "models/blocks/RopeFrequencies.h"

namespace lfc::models {

/// Multiplies split heads by 1 + `gain` x log(1 + floor((position + `shift`) / `period`)).
class PositionScale {
public:
  PositionScale() = default;
  PositionScale(ModelBuilder &b, double gain, int64_t period, int64_t shift = 0);
  Tensor operator()(Tensor x) const;

private:
  Tensor factors; ///< [sequence], after the batch if its entries differ; null if all are 1
};

/// Rotary position embedding.
class Rotary {
public:
  /// `positions` are i32 [batch, sequence], one for each of M-RoPE's sections. With none, all
  /// frequencies follow a token's position in its sequence.
  Rotary(ModelBuilder &b, const RopeFrequencies &rope, bool interleaved,
         llvm::ArrayRef<Tensor> positions = {});

  /// Rotates split heads, or as much of their front as there are frequencies for.
  Tensor operator()(Tensor x) const;
  /// The same for the end of each head.
  Tensor turnEnds(Tensor x) const;
  /// Whether it pairs each element of the first half of such a head with one of the second.
  bool turnsHalves(int64_t headSize) const {
    return !interleaved && 2 * cosines.shape().back() == headSize;
  }
  /// Rotates the pairs that two tensors make, and joins those along their last dimension.
  Tensor turn(llvm::ArrayRef<Tensor> halves) const;

  /// The same angles, for pairs that are neighbours or else half a head apart.
  Rotary withPairs(bool areNeighbours) const {
    Rotary other = *this;
    other.interleaved = areNeighbours;
    return other;
  }

  /// The opposite angles.
  Rotary reversed() const {
    Rotary other = *this;
    other.sines = -sines;
    return other;
  }

  /// Scales split heads by their position, in the families that do.
  Tensor scaleQueries(Tensor x) const { return queryScale(x); }

  double getScoreFactor() const { return scoreFactor; }

private:
  Tensor cosines, sines; ///< [sequence, pairs], after the batch if its entries differ
  PositionScale queryScale;
  bool interleaved;
  double scoreFactor;
};

} // namespace lfc::models
