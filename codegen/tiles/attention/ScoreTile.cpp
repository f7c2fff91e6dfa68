#include "codegen/tiles/attention/ScoreTile.h"

#include <map>
#include <numbers>

using namespace mlir;

namespace lfc::codegen::tiles {
namespace {

constexpr int64_t keysPerWord = 32;

} // namespace

ScoreBits::ScoreBits(TileBuilder &tiles, int64_t queries, int64_t keys)
    : tiles(tiles), queries(queries), keys(keys),
      words(tiles.scratch(ceilDiv(keys, keysPerWord) * queries, tiles.ops().getI32Type())) {}

void ScoreBits::fill(function_ref<Expr(Expr, Expr, int64_t)> bits) {
  tiles.loop(tiles.thread(), ceilDiv(keys, keysPerWord) * queries, tiles.kernel().threads, {},
             [&](Expr index) {
               Expr row = toWord(index) % queries;
               Expr column = toWord(index) / queries * keysPerWord;
               tiles.store(words, index, bits(row, column, std::min(keys, keysPerWord)));
             });
}

void ScoreBits::keepWhereSet(ArrayRef<RegisterTile *> targets) {
  // A thread's first column and a register's offset have no bit in common, so neither carries.
  std::map<int64_t, Expr> loaded;
  tiles.forEach(targets.front()->layout, [&](const Element &element) {
    int64_t offset = element.offset.column / keysPerWord * queries + element.offset.row;
    auto [word, isNew] = loaded.try_emplace(offset);
    if (isNew) {
      Expr first = element.firstColumn / keysPerWord * queries + element.firstRow;
      Expr bits = tiles.load(words, first + offset);
      word->second = bits >> toWord(element.firstColumn % keysPerWord);
    }
    Expr isSet = (word->second & (int64_t{1} << element.offset.column % keysPerWord)) != 0;
    for (RegisterTile *tile : targets)
      (*tile)[element] = select(isSet, (*tile)[element], 0.0F);
  });
}

void ScoreTile::forEach(const Layout &layout, bool wantsSights,
                        function_ref<void(const Element &, Expr, Expr, const Sight *)> body) const {
  std::map<int64_t, std::pair<Expr, Sight>> rows;
  std::map<int64_t, Expr> columns;
  tiles.forEach(layout, [&](const Element &element) {
    auto [row, isNewRow] = rows.try_emplace(element.offset.row);
    if (isNewRow) {
      Query own = queryAt(toWord(element.firstRow) + element.offset.row);
      row->second = {own.head, wantsSights ? frame.sightOf(own.query) : Sight()};
    }
    auto [key, isNewColumn] = columns.try_emplace(element.offset.column);
    if (isNewColumn)
      key->second = keys.begin + toWord(element.firstColumn) + element.offset.column;
    body(element, row->second.first, key->second, &row->second.second);
  });
}

float ScoreTile::toExponent() const {
  return std::numbers::log2e_v<float> * (foldsScale() ? problem.scale : 1);
}

void ScoreTile::modify(RegisterTile &dots, RegisterTile *derivatives) const {
  if (derivatives)
    *derivatives = RegisterTile(dots.layout, 1.0F);
  if (foldsScale())
    return;
  // The weights are about to be rounded to 8 bits, so the hardware's approximations will do.
  using Flags = arith::FastMathFlags;
  constexpr Flags fast = Flags::afn | Flags::contract | Flags::reassoc | Flags::nsz;
  InlineCalls function(tiles, derivatives ? problem.score.withDerivative : problem.score.value,
                       fast);
  Value scale = Expr(problem.scale).emit(tiles);
  forEach(dots.layout, problem.score.readsPositions(),
          [&](const Element &element, Expr head, Expr key, const Sight *sight) {
            dots[element] = tiles.create<arith::MulFOp>(dots[element].emit(tiles), scale, fast);
            if (!problem.score)
              return;
            Exprs results = function(frame.scoreArguments(dots[element], head, sight, key));
            dots[element] = results[0];
            if (derivatives)
              (*derivatives)[element] = results[1];
          });
}

void ScoreTile::mask(RegisterTile &tile, float hidden, const Reach &reach) const {
  auto hide = [&](const Element &element, Expr, Expr key, const Sight *sight) {
    tile[element] = select(sight->sees(key), tile[element], hidden);
  };
  tiles.when(reach.isWhole(keys) == 0, [&] { forEach(tile.layout, true, hide); }, {&tile.values});
}

void ScoreTile::fillMask(ScoreBits &bits) const {
  bits.fill([&](Expr row, Expr column, int64_t) {
    Sight sight = frame.sightOf(queryAt(row).query);
    return sight.bitsFrom(keys.begin + column);
  });
}

void ScoreTile::fillDropout(ScoreBits &bits) const {
  bits.fill([&](Expr row, Expr column, int64_t count) {
    Query own = queryAt(row);
    return frame.keptBits(own.head, own.query, keys.begin + column, count);
  });
}

} // namespace lfc::codegen::tiles
