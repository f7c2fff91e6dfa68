// The elementwise part of a round. Tiles here have a query in each row and a key in each column,
// so a kernel that owns keys passes its own transposed.

#pragma once

#include "codegen/gpu/attention/AttentionFrame.h"
#include "codegen/tiles/TileBuilder.h"

namespace lfc::codegen::tiles {

/// A bit for each score of a tile, in shared memory. Any thread makes a query's bits for 32 keys at
/// once, so Philox's draws are used whole, and a mask is evaluated once, whatever the layout is.
class ScoreBits {
public:
  /// Both counts are powers of two.
  ScoreBits(TileBuilder &tiles, int64_t queries, int64_t keys);

  /// `bits` gives those of `count` keys from a column on, for i32s. A barrier must follow.
  void fill(llvm::function_ref<Expr(Expr row, Expr column, int64_t count)> bits);
  /// Puts zeros in the tiles where the bit is clear.
  void keepWhereSet(llvm::ArrayRef<RegisterTile *> targets);

private:
  TileBuilder &tiles;
  int64_t queries, keys;
  /// [words for a query, queries]
  mlir::Value words;
};

class ScoreTile {
public:
  struct Query {
    Expr head, query;
  };
  /// `queryAt` takes a row of the tile, as an i32.
  ScoreTile(TileBuilder &tiles, const AttentionProblem &problem, const AttentionFrame &frame,
            std::function<Query(Expr row)> queryAt, Interval keys)
      : keys(keys), tiles(tiles), problem(problem), frame(frame), queryAt(std::move(queryAt)) {}

  /// Applies the score function to q . k. The results times `toExponent` are powers of two, which
  /// without a function is all that the scale costs. `derivatives` gets those by the scaled score.
  void modify(RegisterTile &dots, RegisterTile *derivatives = nullptr) const;
  float toExponent() const;

  /// Puts `hidden` where a query does not see a key, unless `reach` says that all see all.
  void mask(RegisterTile &tile, float hidden, const Reach &reach) const;
  /// For a tile of which each thread holds many queries.
  void fillMask(ScoreBits &bits) const;
  void fillDropout(ScoreBits &bits) const;

  const Interval keys;

private:
  /// Calls `body` with each element's head, key and, if wanted, its query's sight.
  void forEach(const Layout &layout, bool wantsSights,
               llvm::function_ref<void(const Element &, Expr head, Expr key, const Sight *)>) const;
  /// A running maximum may be taken before scaling only if that keeps the order.
  bool foldsScale() const { return !problem.score && problem.scale > 0; }

  TileBuilder &tiles;
  const AttentionProblem &problem;
  const AttentionFrame &frame;
  std::function<Query(Expr)> queryAt;
};

} // namespace lfc::codegen::tiles
