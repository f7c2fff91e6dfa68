// Moves a sweep's tiles and multiplies them. Tiling.h says what a sweep is.

#pragma once

#include "codegen/tiles/Pipeline.h"
#include "codegen/tiles/attention/Tiling.h"

namespace lfc::codegen::tiles {

class Sweep {
public:
  /// For each `Side`, and from column 0. An own one is only read if that side is dotted.
  using Sources = std::array<GlobalTile, 2>;

  /// Under a causal mask the last queries have the most to do, and the first keys. Those go first.
  enum class Order { LastFirst, FirstFirst };
  /// `matrixBytes` is what one matrix's blocks visit and no other's do.
  Sweep(TileBuilder &tiles, const GpuDescription &gpu, const SweepShape &shape,
        const Tiling &tiling, Order order, int64_t matrixBytes);

  /// Zeros, for this block's slice.
  RegisterTile sums(Side side) const;
  /// Where that slice begins.
  Expr firstColumn(Side side) const { return slice * tiling.sumWidth(shape.tensors[side], limits); }

  /// Calls `body` for each round, an i32, after a barrier. There may be none.
  void run(const Sources &own, Expr rounds, llvm::ArrayRef<Exprs *> variables,
           llvm::function_ref<Sources(Expr round)> visited, llvm::function_ref<void(Expr)> body);

  // For `body`, which awaits their results.

  /// [own rows, visited rows], in the layout `scores`.
  RegisterTile startDots(Side side);
  void startSum(RegisterTile &sums, const RegisterTile &weights, Side side);

  const Layout scores;
  /// This block's. The first two are indices, and the row is an i32.
  Expr matrix, slice, firstRow;

private:
  using Copy = llvm::function_ref<void(const GlobalTile &, const SharedTile &)>;
  void copyRows(const GlobalTile &from, const SharedTile &to, Side side, Copy copy) const;
  void holdOwnRows(Side side);
  RegisterTile streamDots(Side side);

  TileBuilder &tiles;
  const TileLimits &limits;
  const SweepShape &shape;
  const Tiling &tiling;
  /// The sources are only for streaming. The visited ones are the present round's.
  Sources ownSources, visitedSources;
  std::array<SharedTile, 2> ownTiles, visitedTiles;
  std::array<Fragments, 2> ownFragments;
};

} // namespace lfc::codegen::tiles
