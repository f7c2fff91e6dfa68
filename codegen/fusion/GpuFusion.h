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

  int64_t matrices;
  /// Of each matrix.
  int64_t rows, down, across;
};

/// One thread's part of the `number`th tile, in row-major order.
void emitTile(ElementEmitter &emitter, mlir::gpu::GPUFuncOp function, mlir::Value number,
              mlir::Value thread);

} // namespace lfc::codegen
