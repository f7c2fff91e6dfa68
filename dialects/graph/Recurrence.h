// What the expansions of the ops that mix tokens share.

#pragma once

#include "dialects/graph/Sharding.h"

namespace lfc::graph {

/// Along the sequence. Gradients flow backward.
enum class Direction { Forward, Backward };

inline Tensor exponential(Tensor x) { return x.apply<mlir::math::ExpOp>(); }

/// The slice of `x` at one index of a dimension, which it then lacks.
Tensor sliceAt(Tensor x, int64_t dimension, int64_t index);

/// Lengthens [batch, sequence] positions with more of the last sample, so that its state passes
/// through the padding.
Tensor paddedPositions(Tensor positions, int64_t length);

/// On a context-parallel ring, a rank has two *pieces* of each sequence, dealt in zigzag. A
/// recurrence takes each for a sequence of its own, and exchanges only what passes between them.
class RingPieces {
public:
  explicit RingPieces(const DeviceMesh &mesh) : mesh(mesh) {}

  bool hasRing() const { return !mesh.ring().empty(); }
  int64_t count() const { return hasRing() ? 2 : 1; }
  /// From [batch, sequence, ...] to [batch x count, piece, ...].
  Tensor parted(Tensor x) const;
  Tensor joined(Tensor x) const;

  /// From something of each own piece, [batch x 2, ...], to [all pieces in order, batch, elements].
  Tensor gather(Tensor own) const;
  /// The reverse, to this shape.
  Tensor keep(Tensor all, llvm::ArrayRef<int64_t> shape) const;
  /// Hands `own` from each piece to the next in that direction. The first gets zeros.
  Tensor passOn(Tensor own, Direction direction) const;

  /// From the rank's [batch, sequence, ...] to all ranks' tokens, in order.
  Tensor whole(Tensor x) const;
  /// The rank's tokens of that; and of its sum over the ring.
  Tensor own(Tensor whole) const;
  Tensor ownOfSum(Tensor whole) const;

private:
  const DeviceMesh &mesh;
};

} // namespace lfc::graph
