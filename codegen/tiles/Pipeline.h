// A loop whose tiles travel from global to shared memory some rounds before they are used: by TMA,
// by cp.async, or through registers, whichever is the best that the target and the tile allow.
//
//   Pipeline pipeline(tiles, 3);
//   SharedTile a = pipeline.add(128, 64), b = pipeline.add(128, 64);
//   pipeline.run(0, depth, 64, {&sums.values},
//       [&](Expr k, Fetch &fetch) {
//         fetch.copy({left, leftType, {row, k}}, a);
//         fetch.copy({right, rightType, {column, k}}, b);
//       },
//       [&](Expr, const Stage &stage) { tiles.multiply(sums, stage(a), stage(b).transposed()); });

#pragma once

#include "codegen/tiles/TileBuilder.h"

namespace lfc::codegen::tiles {

/// Gives a round's own copy of one of the pipeline's tiles, or of a slice of one.
struct Stage {
  SharedTile operator()(SharedTile tile) const;

  Expr number;
};

/// Fills one round's tiles, which are given as `Pipeline::add` returned them, or as slices.
class Fetch {
public:
  /// TMA takes a tile that has no `withRows`.
  void copy(const GlobalTile &from, const SharedTile &to);
  /// A prologue. `tile` is called after the present round's matmuls, which hide the latency of
  /// loads that were made before; it captures those by value.
  void compute(std::function<RegisterTile()> tile, const SharedTile &to);

private:
  friend class Pipeline;
  Fetch(TileBuilder &tiles, Stage stage, std::optional<Expr> wanted)
      : tiles(tiles), stage(stage), wanted(wanted) {}

  void startTensorCopies(mlir::Value barriers);
  /// TMA knows only the tensor's own end, so the rows from an `endingAt` on are cleared afterwards.
  void clearTails();
  void storeComputed();

  TileBuilder &tiles;
  Stage stage;
  /// False past the last round.
  std::optional<Expr> wanted;
  /// Whether it copies nothing, and is only told again which tiles TMA has fetched.
  bool isReplay = false;
  bool hasAsyncCopies = false;
  llvm::SmallVector<std::pair<GlobalTile, SharedTile>, 2> tensorCopies;
  llvm::SmallVector<std::pair<std::function<RegisterTile()>, SharedTile>, 2> computed;
};

class Pipeline {
public:
  /// With `overlaps`, a round may leave its matmuls running until the end of the next round, by
  /// `await(sums, count)`. That takes one of at least three stages.
  Pipeline(TileBuilder &tiles, int64_t stages, bool overlaps = false);

  SharedTile add(int64_t rows, int64_t columns, mlir::Type element = {}) {
    return tiles.shared(rows, columns, element, stages);
  }

  /// One round for each index from `begin` to below `end`, which may be none. `fetch` only ever
  /// gets such an index, perhaps twice. A round begins with a barrier, and so does and ends the
  /// whole, which may be run again.
  void run(Expr begin, Expr end, int64_t step, llvm::ArrayRef<Exprs *> variables,
           llvm::function_ref<void(Expr index, Fetch &)> fetch,
           llvm::function_ref<void(Expr index, const Stage &)> consume);

private:
  TileBuilder &tiles;
  int64_t stages;
  /// How many rounds ahead the tiles are fetched.
  int64_t distance;
};

} // namespace lfc::codegen::tiles
