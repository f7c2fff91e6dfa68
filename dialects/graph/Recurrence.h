// What the expansions of convolutions, scans and delta rules share.

#pragma once

#include "dialects/graph/Sharding.h"

namespace lfc::graph {

/// Along the sequence. Gradients flow backward.
enum class Direction { Forward, Backward };

inline Tensor exponential(Tensor x) { return x.apply<mlir::math::ExpOp>(); }

/// The slice of `x` at one index of a dimension, which it then lacks.
Tensor sliceAt(Tensor x, int64_t dimension, int64_t index);

/// On a context-parallel ring, a rank has two *pieces* of each sequence, dealt in zigzag. A
/// recurrence takes each for a sequence of its own, and exchanges only what passes between them.
class RingPieces {
public:
  explicit RingPieces(const DeviceMesh &mesh) : mesh(mesh) {}

  bool hasRing() const { return !mesh.ring().empty(); }
  /// From [batch, sequence, ...] to [batch x pieces, piece, ...]. Without a ring there is one.
  Tensor parted(Tensor x) const;

  /// From something of each own piece, [batch x 2, ...], to [all pieces in order, batch, elements].
  Tensor gather(Tensor own) const;
  /// The reverse, to this shape.
  Tensor keep(Tensor all, llvm::ArrayRef<int64_t> shape) const;
  /// Hands `own` from each piece to the next in that direction. The first gets zeros.
  Tensor passOn(Tensor own, Direction direction) const;

private:
  const DeviceMesh &mesh;
};

} // namespace lfc::graph
