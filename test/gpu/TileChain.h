#pragma once

#include "test/gpu/Harness.h"

namespace lfc::test {

/// A kernel that uses each part of the tile layer: with s = q k^T over the first `keys` rows of k,
/// out = s v, and `sums` holds the sums of out's rows, and then those of its columns.
struct TileChain {
  int64_t warps = 4, warpColumns = 1, stages = 2;
  int64_t keyTile = 32, keys = 0;
  /// Whether q is stored as [size, queries], and v as [size, keys].
  bool transposes = false;
  bool holdsQueries = false;
};

/// Arguments: q, k, v, out, sums. One block does all.
void addTileChain(Kernels &kernels, const TileChain &chain, const Tensor &q, const Tensor &k,
                  const Tensor &v, const Tensor &out, const Tensor &sums);

} // namespace lfc::test
