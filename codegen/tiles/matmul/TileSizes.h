#pragma once

#include "codegen/targets/Target.h"
#include "codegen/tiles/matmul/Problem.h"

namespace lfc::codegen::matmul {

/// A block's tile of the result, and how it is computed.
struct TileSizes {
  /// The columns are those of all the result's parts together.
  int64_t rows = 0, columns = 0;
  /// Those that are multiplied at a time: all of them, but in FP8.
  int64_t pieceColumns = 0;
  /// What one round of the pipeline sums over.
  int64_t depth = 0;
  int64_t stages = 0;
  int64_t warps = 0, warpColumns = 0;
};

/// The one that is estimated to be fastest, and then those that are worth timing against it. There
/// are none if no tile fits the GPU's shared memory.
llvm::SmallVector<TileSizes, 2> chooseTileSizes(const Problem &problem, const GpuDescription &gpu);

} // namespace lfc::codegen::matmul
