#include "codegen/gpu/attention/Visibility.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

constexpr int64_t beyondAllKeys = int64_t{1} << 30;

Expr isFalse(Expr condition) { return condition == 0; }

/// How a `Reach`'s word of two sets of queries combines.
Expr joinWord(size_t word, Expr a, Expr b) {
  size_t place = word % Reach::wordsPerInterval;
  return place == 0 || place == 3 ? min(a, b) : max(a, b);
}

} // namespace

Expr Sight::sees(Expr key) const {
  Expr seen = keys.holds(key);
  for (const Interval &hole : holes)
    seen = seen & isFalse(hole.holds(key));
  return seen;
}

Expr Sight::bitsFrom(Expr firstKey) const {
  auto below = [&](Expr key) {
    Expr count = max(key, firstKey) - firstKey;
    return select(count < 32, (1 << min(count, 31)) - 1, -1);
  };
  auto bitsOf = [&](const Interval &own) { return below(own.end) & (below(own.begin) ^ -1); };
  Expr bits = bitsOf(keys);
  for (const Interval &hole : holes)
    bits = bits & (bitsOf(hole) ^ -1);
  return bits;
}

Expr Sight::positionOf(Expr key) const {
  return gapEnd ? key + select(key < *gapEnd, shift, shift - gapLength) : key + shift;
}

Reach::Reach(const Sight &sight) {
  auto add = [&](const Interval &own) {
    Expr hasKeys = own.begin < own.end;
    words.append({select(hasKeys, own.begin, beyondAllKeys), select(hasKeys, own.end, 0), own.begin,
                  own.end});
  };
  add(sight.keys);
  llvm::for_each(sight.holes, add);
}

void Reach::join(const Reach &other) {
  for (auto [number, word] : llvm::enumerate(words))
    word = joinWord(number, word, other.words[number]);
}

void Reach::joinLanes(KernelBuilder &kernel, int64_t lanes) {
  for (size_t word = 0; word < words.size(); ++word)
    if (!matchPattern(words[word].emit(kernel), m_Constant()))
      words[word] = kernel.reduceLanes(words[word], lanes,
                                       [&](Expr a, Expr b) { return joinWord(word, a, b); });
}

Expr Reach::meets(const Interval &tile) const {
  Expr met = ofAny(0).meets(tile);
  for (int64_t hole = 1; hole < intervals(); ++hole)
    met = met & isFalse(ofAll(hole).holds(tile));
  return met;
}

Expr Reach::isWhole(const Interval &tile) const {
  Expr whole = ofAll(0).holds(tile);
  for (int64_t hole = 1; hole < intervals(); ++hole)
    whole = whole & isFalse(ofAny(hole).meets(tile));
  return whole;
}

Reach::Tiles Reach::tilesOf(int64_t size) const {
  Expr end = (hull().end + (size - 1)) / size, first = min(hull().begin / size, end);
  Tiles tiles{size, first, end - first};
  // Of several holes, the widest is skipped and the others are masked.
  for (int64_t hole = 1; hole < intervals(); ++hole) {
    Expr begin = max((ofAll(hole).begin + (size - 1)) / size, first);
    Expr skipped = max(min(ofAll(hole).end / size, end), begin) - begin;
    tiles.firstSkipped =
        tiles.firstSkipped ? select(tiles.skipped < skipped, begin, *tiles.firstSkipped) : begin;
    tiles.skipped = max(tiles.skipped, skipped);
  }
  tiles.count = tiles.count - tiles.skipped;
  return tiles;
}

Expr Reach::Tiles::operator[](Expr n) const {
  Expr tile = first + n;
  return (firstSkipped ? select(tile < *firstSkipped, tile, tile + skipped) : tile) * size;
}

Interval hullWhere(KernelBuilder &kernel, int64_t lanes, Expr count,
                   function_ref<Expr(Expr item)> holds) {
  Exprs hull = {count, toWord(kernel.constant(0))};
  kernel.loop(kernel.thread() % lanes, toIndex(count), lanes, {&hull}, [&](Expr index) {
    Expr item = toWord(index), isIn = holds(item);
    hull = {select(isIn, min(hull[0], item), hull[0]), select(isIn, item + 1, hull[1])};
  });
  Expr begin = kernel.reduceLanes(hull[0], lanes, min);
  return {begin, max(begin, kernel.reduceLanes(hull[1], lanes, max))};
}

} // namespace lfc::codegen
