// Which keys a query sees, and which a tile of queries does. All numbers here are i32, and count a
// kernel's own keys: those of its block, if it has a block of a larger attention.

#pragma once

#include "codegen/gpu/KernelBuilder.h"

namespace lfc::codegen {

/// [begin, end), which is empty unless begin < end.
struct Interval {
  Expr holds(Expr key) const { return (begin <= key) & (key < end); }
  Expr holds(const Interval &tile) const { return (begin <= tile.begin) & (tile.end <= end); }
  /// For one that is not empty, or whose end is 0.
  Expr meets(const Interval &tile) const { return (begin < tile.end) & (tile.begin < end); }

  Expr begin, end;
};

/// What one query sees.
struct Sight {
  Expr sees(Expr key) const;
  /// Bit n says whether it sees the n-th key from `firstKey`.
  Expr bitsFrom(Expr firstKey) const;
  /// In the query's sample, as a score function takes it.
  Expr positionOf(Expr key) const;

  Interval keys;
  llvm::SmallVector<Interval, 1> holes;
  Expr position;

  /// A key's position is its number plus `shift`, less `gapLength` from `gapEnd` on.
  Expr shift;
  std::optional<Expr> gapEnd;
  Expr gapLength;
};

/// What a set of queries sees. It assumes nothing of how their sights are ordered.
class Reach {
public:
  static constexpr int64_t wordsPerInterval = 4;

  explicit Reach(const Sight &sight);
  /// From the `words` of another.
  explicit Reach(Exprs words) : words(std::move(words)) {}

  /// Adds the queries of another, or of the warp's other lanes.
  void join(const Reach &other);
  void joinLanes(KernelBuilder &kernel, int64_t lanes);

  /// False only if no query sees any of these keys.
  Expr meets(const Interval &tile) const;
  /// True only if every query sees them all.
  Expr isWhole(const Interval &tile) const;
  /// The least interval outside which no query sees a key.
  Interval hull() const { return ofAny(0); }

  /// The tiles of keys that the queries meet: a run of them, less the run that lies in a hole.
  struct Tiles {
    /// The first key of the n-th.
    Expr operator[](Expr n) const;

    int64_t size;
    Expr first, count;
    std::optional<Expr> firstSkipped;
    Expr skipped = 0;
  };
  Tiles tilesOf(int64_t size) const;

  /// For the keys and then for each hole: the queries' intervals' hull, and their intersection.
  Exprs words;

private:
  int64_t intervals() const { return std::ssize(words) / wordsPerInterval; }
  Interval ofAny(int64_t n) const { return intervalAt(n * wordsPerInterval); }
  Interval ofAll(int64_t n) const { return intervalAt(n * wordsPerInterval + 2); }
  Interval intervalAt(int64_t word) const { return {words[word], words[word + 1]}; }
};

/// The least interval that has each of `count` items for which `holds`, or else an empty one. A
/// warp's `lanes` share the search, and all get its result.
Interval hullWhere(KernelBuilder &kernel, int64_t lanes, Expr count,
                   llvm::function_ref<Expr(Expr item)> holds);

} // namespace lfc::codegen
