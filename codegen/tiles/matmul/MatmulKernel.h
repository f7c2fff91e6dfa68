// A block's work: `multiplyTile` runs the pipeline over the depth, and `finishTile` does all that
// follows.

#pragma once

#include "codegen/fusion/ElementEmitter.h"
#include "codegen/tiles/Replacement.h"
#include "codegen/tiles/TileBuilder.h"
#include "codegen/tiles/matmul/BlockOrder.h"

namespace lfc::codegen::matmul {

/// What the parts of the kernel share.
class MatmulKernel {
public:
  /// `partialSums` is the workspace, or null where the epilogue sums no rows.
  MatmulKernel(const KernelSite &site, const Problem &problem, const TileSizes &sizes,
               mlir::Value partialSums);

  KernelCall call() const { return {tiles.kernel(), views, static_cast<bool>(problem.extent)}; }

  /// The argument that a view is passed as; null for one that a prologue stands in for.
  mlir::Value arrayOf(mlir::Value view) const { return arrays.lookup(view); }
  /// The tile that begins at a stored row and column, of the block's own matrix.
  tiles::GlobalTile tileOf(View view, Expr row, Expr column) const;

  int64_t threads() const { return sizes.warps * gpu.warpWidth; }
  /// The tile's columns in each part of the result.
  int64_t partColumns() const { return sizes.columns / problem.parts(); }

  const Problem &problem;
  const TileSizes sizes;
  const GpuDescription &gpu;
  const mlir::Value partialSums;

private:
  const llvm::SmallVector<mlir::Value> views;
  llvm::DenseMap<mlir::Value, mlir::Value> arrays;

public:
  tiles::TileBuilder tiles;
  BlockTile block;
};

/// Of the workspace: for each of the epilogue's row sums and each column of tiles, every row's sum.
mlir::MemRefType partialSumsType(const Problem &problem, const TileSizes &sizes);

/// Emits a fused launch's values inside the matmul's kernel, a vector at a time. It remembers what
/// it has emitted, so one serves within a single region.
class FusionEvaluator {
public:
  /// A vector lies within one run of so many `columns`.
  FusionEvaluator(MatmulKernel &kernel, const FusedLaunch &fused, int64_t columns);

  const KernelPlan &plan() const { return kernelPlan; }
  int64_t width() const { return emitter.options.width; }
  /// The emitter, placed where the kernel has got to.
  ElementEmitter *operator->();

  /// Of the vector that starts at an element of the domain, counted in row-major order.
  Position positionOf(Expr element);
  mlir::Value pack(llvm::ArrayRef<Expr> lanes);
  Exprs unpack(mlir::Value vector);
  /// Gives an epilogue the lanes of each part of the result at `position`.
  void supply(const exec::Epilogue &epilogue, const Position &position,
              llvm::function_ref<Exprs(int64_t part)> lanesOf);

private:
  tiles::TileBuilder &tiles;
  KernelPlan kernelPlan;
  mlir::ImplicitLocOpBuilder builder;
  ElementEmitter emitter;
};

/// The first element of each run of `width` registers, with the number of its first register.
void forEachRun(tiles::TileBuilder &tiles, const tiles::Layout &layout, int64_t width,
                llvm::function_ref<void(const tiles::Element &, size_t)> body);

/// The sums of an FP8 matmul. Each round's are found apart, and join them under that round's
/// scales. That also keeps the total in f32, where Hopper's FP8 instructions add with fewer bits.
class ScaledSums {
public:
  explicit ScaledSums(MatmulKernel &kernel);

  /// Of the round at that depth. Both tiles are [lines, depth].
  void add(Expr at, const tiles::SharedTile &a, const tiles::SharedTile &b);

  tiles::RegisterTile total;

private:
  /// Of one of an operand's `count` lines, or past those of the last.
  Expr scaleOf(const Scales &scales, Expr line, int64_t count, Expr at);

  MatmulKernel &kernel;
  tiles::Layout piece;
};

/// Takes a low-rank term through the registers, a slice of its depth at a time. Where those have
/// room, the first slice waits there while the main loop runs.
class LowRankTerm {
public:
  explicit LowRankTerm(MatmulKernel &kernel);

  void addTo(tiles::RegisterTile &sums);

private:
  /// Of a, and then of each part of b, as they are stored.
  using Slice = llvm::SmallVector<tiles::RegisterTile, 3>;
  Slice load(Expr first);
  tiles::RegisterTile load(const Operand &operand, Expr line, int64_t lines, Expr first);
  void multiply(tiles::RegisterTile &sums, Slice slice, Expr first);

  MatmulKernel &kernel;
  int64_t rank = 0, depth = 0;
  Slice waiting;
};

tiles::RegisterTile multiplyTile(MatmulKernel &kernel);
void finishTile(MatmulKernel &kernel, tiles::RegisterTile sums);

} // namespace lfc::codegen::matmul
