#pragma once

#include "codegen/fusion/ElementEmitter.h"
#include "codegen/gpu/GpuKernel.h"

namespace lfc::codegen {

/// Its arguments are as `KernelPlan::argumentTypes` has them.
GpuKernel emitGpuFusion(const KernelSite &site, exec::KernelOp kernel);

/// In a kernel that quantizes, a block takes a tile of 128 x 128 elements. That holds whole lines
/// and squares of the matrix and of its transpose, so one read serves all forms.
struct Tiling {
  static constexpr int64_t threads = 256;

  explicit Tiling(const KernelPlan &plan)
      : matrices(plan.getDomain().tiledMatrices), rows(plan.rows() / matrices),
        down(llvm::divideCeilSigned(rows, graph::scaleBlock)),
        across(llvm::divideCeilSigned(plan.columns(), graph::scaleBlock)) {}

  int64_t count() const { return matrices * down * across; }
  /// The most that a block takes.
  static int64_t sharedBytes(exec::KernelOp kernel);

  int64_t matrices;
  /// Of each matrix.
  int64_t rows, down, across;
};

/// A block's tile, and what the kernel around it provides. Numbers are of the emitter's index type.
struct TileSite {
  mlir::Value thread;
  /// Of the first element. Unless a scale spans rows, the row may be any.
  mlir::Value matrix, row, column;
  /// Null where the rows go on to the matrix's end.
  mlir::Value rowEnd;
  /// A flat array in shared memory.
  std::function<mlir::Value(int64_t size, mlir::Type element)> allocate;
  /// Optional. It may `define` values at a position, which lies in the tile, before any is needed.
  std::function<void(const Position &, mlir::Value row, mlir::Value column)> supply;
};

/// One thread's part of a tile.
void emitTile(ElementEmitter &emitter, const TileSite &site);

} // namespace lfc::codegen
