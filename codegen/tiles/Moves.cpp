// Tiles between registers, shared memory and global memory.

#include "codegen/gpu/simt/Simt.h"
#include "codegen/tiles/TileBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

#include <numeric>

using namespace mlir;

namespace lfc::codegen::tiles {
namespace {

struct GlobalRun {
  /// The first of its registers.
  size_t first;
  Offset offset;
  Expr index, isInside;
};

void forEachRun(TileBuilder &tiles, const GlobalTile &tile, const Layout &layout, int64_t width,
                function_ref<void(const GlobalRun &)> body) {
  SmallVector<int64_t> strides = stridesOf(tile.type);
  Expr base = tiles.constant(0);
  for (auto [coordinate, stride] : llvm::zip_equal(tile.origin, strides))
    base = base + tiles.constant(coordinate) * stride;
  // What is left of the tensor, cut to the tile, so that each element's test takes 32 bits.
  auto leftOf = [&](Expr first, Expr end, int64_t extent) {
    first = tiles.constant(first);
    return toWord(min(max(first, end) - first, extent));
  };
  Expr rowEnd = tile.type.getDimSize(tile.rowDimension);
  Expr rowsLeft =
      leftOf(tile.origin[tile.rowDimension],
             tile.rowEnd ? min(tiles.constant(*tile.rowEnd), rowEnd) : rowEnd, layout.rows);
  int64_t columns = tile.type.getShape().back(), rowStride = strides[tile.rowDimension];
  std::optional<Expr> columnsLeft;
  if (!tile.origin.back().isZero() || columns < layout.columns)
    columnsLeft = leftOf(tile.origin.back(), columns, layout.columns);

  size_t next = 0;
  DenseMap<int64_t, GlobalTile::Row> rows;
  tiles.forEach(layout, [&](const Element &element) {
    size_t first = next++;
    if (first % width != 0)
      return;
    auto [entry, isNew] = rows.try_emplace(element.offset.row);
    GlobalTile::Row &row = entry->second;
    if (isNew) {
      row = tile.rowAt
                ? tile.rowAt(element)
                : GlobalTile::Row{element.row() * rowStride, toWord(element.row()) < rowsLeft};
      row.distance = base + element.firstColumn + row.distance;
    }
    Expr isInside =
        columnsLeft ? (toWord(element.column()) < *columnsLeft) & row.exists : row.exists;
    body({first, element.offset, row.distance + element.offset.column, isInside});
  });
}

/// By stored rows and columns, and the widest access.
std::pair<Layout, int64_t> asStored(const SharedTile &tile, const Layout &layout) {
  assert(layout.rows <= tile.rows() && layout.columns <= tile.columns());
  Layout stored = tile.isTransposed ? layout.transposed() : layout;
  int64_t width = std::gcd(stored.runLength(), 16 / elementBytesOf(tile.array));
  return {stored, std::gcd(width, std::gcd(tile.panelColumns, tile.first.column))};
}

RegisterTile widened(RegisterTile tile, Value array) {
  if (getElementTypeOrSelf(array).isBF16())
    for (Expr &value : tile.values)
      value = widen(value);
  return tile;
}

void whenOwner(TileBuilder &tiles, const Layout &layout, function_ref<void()> body) {
  layout.copyBits() == 0 ? body() : tiles.when(tiles.isOwner(layout), body);
}

} // namespace

RegisterTile TileBuilder::loadRaw(const SharedTile &from, const Layout &layout) {
  auto [stored, width] = asStored(from, layout);
  auto indexOf = addressing(from, stored.threads);
  RegisterTile tile;
  tile.layout = layout;
  for (size_t first = 0; first < stored.registers.size(); first += width)
    tile.values.append(loadAligned(from.array, indexOf(stored.registers[first]), width));
  return tile;
}

RegisterTile TileBuilder::loadRaw(const GlobalTile &from, const Layout &layout) {
  int64_t width = std::gcd(layout.runLength(), from.accessWidth());
  Value zeros = arith::ConstantOp::create(
      ops(), location(), ops().getZeroAttr(VectorType::get(width, from.type.getElementType())));
  RegisterTile tile;
  tile.layout = layout;
  // With no branch, all of a tile's loads are in flight together.
  forEachRun(*this, from, layout, width, [&](const GlobalRun &run) {
    Expr lanes = loadVector(from.array, select(run.isInside, run.index, 0), width);
    Value kept = select(run.isInside, lanes, {*this, zeros}).emit(*this);
    for (int64_t lane = 0; lane < width; ++lane)
      tile.values.push_back(create<vector::ExtractOp>(kept, lane));
  });
  return tile;
}

RegisterTile TileBuilder::load(const SharedTile &from, const Layout &layout) {
  return widened(loadRaw(from, layout), from.array);
}

RegisterTile TileBuilder::load(const GlobalTile &from, const Layout &layout) {
  return widened(loadRaw(from, layout), from.array);
}

void TileBuilder::store(const RegisterTile &tile, const SharedTile &to) {
  auto [stored, width] = asStored(to, tile.layout);
  auto indexOf = addressing(to, stored.threads);
  whenOwner(*this, stored, [&] {
    for (size_t first = 0; first < stored.registers.size(); first += width)
      storeAligned(to.array, indexOf(stored.registers[first]),
                   ArrayRef(tile.values).slice(first, width));
  });
}

void TileBuilder::store(const RegisterTile &tile, const GlobalTile &to) {
  int64_t width = std::gcd(tile.layout.runLength(), to.accessWidth());
  whenOwner(*this, tile.layout, [&] {
    forEachRun(*this, to, tile.layout, width, [&](const GlobalRun &run) {
      when(run.isInside, [&] {
        storeAligned(to.array, run.index, ArrayRef(tile.values).slice(run.first, width));
      });
    });
  });
}

void TileBuilder::storeCoalesced(const RegisterTile &tile, const GlobalTile &to) {
  Scope scope(*this);
  SharedTile staging = staged(tile, to.type.getElementType());
  store(loadRaw(staging, copyLayout(to, tile.layout.rows, tile.layout.columns)), to);
}

Layout TileBuilder::copyLayout(const GlobalTile &tile, int64_t rows, int64_t columns) const {
  return Layout::coalesced(rows, columns, std::gcd(tile.accessWidth(), columns), kernel().threads);
}

bool TileBuilder::copiesAsync(const GlobalTile &from, const SharedTile &to) const {
  assert(!to.isTransposed && getElementTypeOrSelf(to.array) == from.type.getElementType());
  int64_t width = asStored(to, copyLayout(from, to.rows(), to.columns())).second;
  return mma.hasCpAsync && std::min(width, from.accessWidth()) * elementBytesOf(to.array) == 16;
}

void TileBuilder::copyAsync(const GlobalTile &from, const SharedTile &to,
                            std::optional<Expr> wanted) {
  Layout layout = copyLayout(from, to.rows(), to.columns());
  auto indexOf = addressing(to, layout.threads);
  whenOwner(*this, layout, [&] {
    forEachRun(*this, from, layout, from.accessWidth(), [&](const GlobalRun &run) {
      Value target = indexOf(run.offset).emit(*this);
      Value isValid = (wanted ? *wanted & run.isInside : run.isInside).emit(*this);
      simt::CopyAsyncOp::create(ops(), location(), from.array, run.index.emit(*this), to.array,
                                target, isValid);
    });
  });
}

void TileBuilder::copy(const GlobalTile &from, const SharedTile &to) {
  if (!copiesAsync(from, to))
    return store(loadRaw(from, copyLayout(from, to.rows(), to.columns())), to);
  copyAsync(from, to, std::nullopt);
  simt::CommitCopiesOp::create(ops(), location());
  hasLooseCopies = true;
}

void TileBuilder::awaitCopies() {
  if (mma.hasCpAsync)
    simt::WaitCopiesOp::create(ops(), location(), 0);
  barrier();
}

} // namespace lfc::codegen::tiles
