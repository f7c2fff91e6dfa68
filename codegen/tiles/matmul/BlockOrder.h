// Which tile of the result each block computes. Blocks that run at the same time should read the
// same tiles of a and b, so that those come from the L2 cache.

#pragma once

#include "codegen/gpu/KernelBuilder.h"
#include "codegen/tiles/matmul/TileSizes.h"

namespace lfc::codegen::matmul {

struct BlockTile {
  /// The tile's first element. The column is counted within each part of the result.
  Expr matrix, row, column;
  Expr depthBegin;
  /// Where the rows and the depth end, if that is only known at run time. What follows may be NaN.
  std::optional<Expr> rowEnd, depthEnd;
  /// False in a block that has no work.
  Expr isNeeded;
};

int64_t countBlocks(const Problem &problem, const TileSizes &sizes);

/// `offsets` and `extent` are the kernel's arguments, where the problem has them.
BlockTile tileOfBlock(KernelBuilder &kernel, const Problem &problem, const TileSizes &sizes,
                      mlir::Value offsets, mlir::Value extent);

} // namespace lfc::codegen::matmul
