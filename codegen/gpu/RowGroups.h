#pragma once

#include "codegen/gpu/KernelBuilder.h"

namespace lfc::codegen {

/// The groups of a grouped matmul's rows, as a kernel finds them. The offsets are data, so a grid
/// is sized for the worst of them, and each is held inside the rows before it is used.
///
/// No tile lies across two groups. Group g's tiles are numbered from firstRow(g) / height + g on,
/// which leaves each group enough numbers and at most one to spare.
struct RowGroups {
  struct Tile {
    Expr group, begin, groupEnd;
    /// False for a number that is to spare.
    Expr exists;
  };

  static int64_t countTiles(int64_t rows, int64_t groups, int64_t height) {
    return rows / height + groups;
  }

  /// The first row of `group`, which is the end of the group before.
  Expr firstRow(Expr group) const { return toIndex(min(kernel.load(offsets, group), rows)); }
  Tile findTile(Expr number, int64_t height) const;

  KernelBuilder &kernel;
  mlir::Value offsets;
  int64_t groups, rows;
};

} // namespace lfc::codegen
