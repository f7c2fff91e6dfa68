// Runs of `stride` tokens, into which `graph.compress` cuts each sample.
//
// Samples begin anywhere in a row, but the ends of two runs are at least `stride` apart. So each
// aligned block of that many tokens has at most one, and the blocks can stand for the runs.

#pragma once

#include "dialects/graph/GraphBuilder.h"

namespace lfc::graph {

class Runs {
public:
  /// From i32 [batch, length]. The stride is at least 2.
  Runs(Tensor positions, int64_t stride)
      : stride(stride), count(llvm::divideCeilSigned(positions.shape()[1], stride)),
        isEnd(equal(remainder(positions, stride), positions.filled(stride - 1))) {}

  /// From i32 [batch, length], none negative, to [batch, count]: each block's value at the end of
  /// its run, or 0 if it has none.
  Tensor atEnds(Tensor x) const {
    Tensor padded = zeroPadded(keepWhere(isEnd, x.widened()), 1, count * stride);
    return padded.reshape({x.shape()[0], count, stride}).reduce(ReduceKind::Max, 2).to(x.element());
  }

  const int64_t stride, count;
  const Tensor isEnd; ///< [batch, length]
};

/// The rows of [batch, n, ...] that `indices`, which are [batch, ...], name in their batch entry.
inline Tensor rowsInEntry(Tensor table, Tensor indices) {
  const int64_t rows = rowsBefore(table.shape(), 2);
  Tensor first =
      table.getBuilder().iota(indices.shape(), 0) * static_cast<double>(table.shape()[1]);
  return rowsAt(table.reshape({rows, typeOf(table).getNumElements() / rows}), first + indices);
}

} // namespace lfc::graph
