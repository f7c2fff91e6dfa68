// Register tiles, and the block's shared memory.

#include "codegen/tiles/TileBuilder.h"

#include "codegen/gpu/simt/Simt.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"

#include <numeric>

using namespace mlir;

namespace lfc::codegen::tiles {
namespace {

/// c^T = b x a^T is the same instruction, with its operands in each other's place.
MmaDescription swapped(MmaDescription mma) {
  std::swap(mma.m, mma.n);
  std::swap(mma.a, mma.b);
  for (Offset &step : llvm::concat<Offset>(mma.c.lanes, mma.c.registers))
    step = step.transposed();
  return mma;
}

/// Whether each lane holds the same rows of c as of a, and its columns of c could be a's.
bool chains(const MmaDescription &mma) {
  return llvm::all_of_zip(mma.c.lanes, mma.a.lanes,
                          [&](Offset c, Offset a) { return c.row == a.row && c.column < mma.k; });
}

bool prefersSwap(const MmaDescription &mma) { return !chains(mma) && chains(swapped(mma)); }

/// The order of k is free if both operands share it. This takes the one in which c is the next a.
MmaDescription oriented(const MmaDescription &given) {
  MmaDescription mma = prefersSwap(given) ? swapped(given) : given;
  if (!chains(mma))
    return mma;
  std::map<int64_t, int64_t> renamed;
  int64_t taken = 0;
  for (auto [c, a] : llvm::zip_equal(mma.c.lanes, mma.a.lanes))
    taken |= renamed[a.column] = c.column;
  for (Offset step : mma.a.registers)
    if (step.column != 0)
      taken |= renamed[step.column] = ~taken & (taken + 1); // the least that is free
  for (Offset &step :
       llvm::concat<Offset>(mma.a.lanes, mma.a.registers, mma.b.lanes, mma.b.registers))
    step.column = renamed[step.column];
  return mma;
}

/// Of a stored place in the whole tile.
Expr addressIn(const SharedTile &tile, Expr row, Expr column) {
  int64_t width = tile.panelColumns, bytes = elementBytesOf(tile.array);
  if (!tile.isSwizzled)
    return row * width + column + tile.start;
  Expr turn = (row / (128 / bytes / width) & (width * bytes / 16 - 1)) * (16 / bytes);
  return column / width * (tile.panelRows * width) + row * width + (column % width ^ turn) +
         tile.start;
}

} // namespace

TileLimits::TileLimits(const GpuDescription &gpu) : warpWidth(gpu.warpWidth) {
  MmaDescription mma = oriented(*gpu.mma);
  rows = mma.m;
  columns = mma.n;
  depth = mma.k;
  // The hardware swizzles by the address, whose pattern repeats after 8 rows of 128 bytes.
  sharedAlignment = mma.hasWgmma || mma.hasTma ? swizzleAlignment : 128;
  // A pipeline's mbarriers come on top.
  sharedBytes = gpu.mostSharedBytes() - (mma.hasTma ? sharedAlignment : 0);
  hasAsyncCopies = mma.hasCpAsync;
  hasWarpgroups = mma.hasWgmma;
  chainsInRegisters = chains(mma);
}

TileBuilder::TileBuilder(const KernelSite &site, ArrayRef<MemRefType> operands, int64_t blocks,
                         int64_t warps)
    : KernelBuilder(site, operands, blocks, warps * site.gpu.warpWidth), limits(site.gpu),
      mma(oriented(*site.gpu.mma)), swapsOperands(prefersSwap(*site.gpu.mma)) {
  site.location.getContext()->loadDialect<simt::SimtDialect>();
}

//===-- Registers --===//

std::pair<Expr, Expr> TileBuilder::originOf(ArrayRef<Offset> threads) {
  auto along = [&](int64_t Offset::*axis) {
    Expr sum = constant(0);
    // Bits whose steps double from one to the next are one field of the thread's number.
    for (size_t bit = 0, end = 1; bit < threads.size(); bit = end++) {
      int64_t step = threads[bit].*axis;
      while (end < threads.size() && threads[end].*axis == step << (end - bit))
        ++end;
      if (step != 0)
        sum = sum + (thread() >> bit & ((int64_t{1} << (end - bit)) - 1)) * step;
    }
    return sum;
  };
  Expr row = along(&Offset::row);
  return {row, along(&Offset::column)};
}

void TileBuilder::forEach(const Layout &layout, function_ref<void(const Element &)> body) {
  auto [row, column] = originOf(layout.threads);
  for (Offset offset : layout.registers)
    body({row, column, offset});
}

RegisterTile TileBuilder::map(const Layout &layout, function_ref<Expr(const Element &)> body) {
  RegisterTile tile;
  tile.layout = layout;
  forEach(layout, [&](const Element &element) { tile.values.push_back(body(element)); });
  return tile;
}

Expr TileBuilder::isOwner(const Layout &layout) { return (thread() & layout.copyBits()) == 0; }

RegisterTile TileBuilder::reduceOwn(const RegisterTile &tile, Combine combine) {
  RegisterTile own;
  own.layout = tile.layout;
  own.layout.registers = tile.layout.perRow().registers;
  for (Offset row : own.layout.registers) {
    std::optional<Expr> total;
    for (auto [offset, value] : llvm::zip_equal(tile.layout.registers, tile.values))
      if (offset.row == row.row)
        total = total ? combine(*total, constant(value)) : constant(value);
    own.values.push_back(*total);
  }
  return own;
}

RegisterTile TileBuilder::reduceRows(const RegisterTile &tile, Combine combine) {
  RegisterTile parts = reduceOwn(tile, combine);
  // After the shuffles, a row has a column for each warp that shares it.
  parts.layout.columns = 1;
  for (auto [bit, step] : llvm::enumerate(parts.layout.threads)) {
    if (step.column == 0)
      continue;
    if (int64_t mask = int64_t{1} << bit; mask < limits.warpWidth) {
      for (Expr &value : parts.values)
        value = combine(value, shuffleXor(value, mask));
      step.column = 0;
    } else {
      step.column = parts.layout.columns;
      parts.layout.columns *= 2;
    }
  }
  if (parts.layout.columns == 1)
    return parts;

  Layout rows = tile.layout.perRow(), whole{rows.rows, parts.layout.columns, rows.threads, {}};
  for (Offset row : rows.registers)
    for (int64_t column = 0; column < whole.columns; ++column)
      whole.registers.push_back({row.row, column});
  RegisterTile totals =
      reduceOwn(convert(parts, whole, parts.values.front().emit(*this).getType()), combine);
  totals.layout = rows;
  return totals;
}

RegisterTile TileBuilder::convert(const RegisterTile &tile, const Layout &layout, Type element) {
  Scope scope(*this);
  return load(staged(tile, element), layout);
}

SharedTile TileBuilder::staged(const RegisterTile &tile, Type element) {
  SharedTile staging = shared(tile.layout.rows, tile.layout.columns, element);
  KernelBuilder::barrier();
  store(tile, staging);
  KernelBuilder::barrier();
  return staging;
}

//===-- Shared memory --===//

Value TileBuilder::allocate(int64_t size, Type element, int64_t alignment) {
  if (!arena)
    arena = sharedArray(1, ops().getI8Type());
  auto bytes = cast<MemRefType>(arena.getType());
  auto start = static_cast<int64_t>(llvm::alignTo(sharedInUse, alignment));
  sharedInUse = start + size * element.getIntOrFloatBitWidth() / 8;
  if (sharedInUse > bytes.getNumElements())
    arena.setType(bytes.clone({sharedInUse}));
  return memref::ViewOp::create(ops(), location(), bytes.clone({size}, element), arena,
                                Expr(start).emit(*this), ValueRange());
}

Value TileBuilder::scratch(int64_t size, Type element) {
  return allocate(size, element, arrayAlignment);
}

SharedTile TileBuilder::shared(int64_t rows, int64_t columns, Type element, int64_t stages) {
  element = element ? element : ops().getBF16Type();
  int64_t bytes = element.getIntOrFloatBitWidth() / 8;
  int64_t panelBytes = std::gcd(columns * bytes, int64_t{128});
  bool isSwizzled = panelBytes >= 32 && rows % 8 == 0;
  auto stageSize =
      static_cast<int64_t>(llvm::alignTo(rows * columns, limits.sharedAlignment / bytes));
  return {.array = allocate(stages * stageSize, element, limits.sharedAlignment),
          .stageSize = stageSize,
          .panelRows = rows,
          .panelColumns = isSwizzled ? panelBytes / bytes : columns,
          .isSwizzled = isSwizzled,
          .stored = {rows, columns}};
}

std::function<Expr(Offset)> TileBuilder::addressing(const SharedTile &tile,
                                                    ArrayRef<Offset> threads) {
  // The swizzle repeats after 8 rows, and in each panel. So places that differ by such steps are a
  // constant apart, and only a few addresses take registers.
  return [tile, origin = originOf(threads),
          known = DenseMap<std::pair<int64_t, int64_t>, Expr>()](Offset offset) mutable {
    offset = offset + tile.first;
    Offset low =
        tile.isSwizzled ? Offset{offset.row % 8, offset.column % tile.panelColumns} : Offset();
    auto [entry, isNew] = known.try_emplace({low.row, low.column});
    if (isNew)
      entry->second = addressIn(tile, origin.first + low.row, origin.second + low.column);
    return entry->second + tile.indexOf({offset.row - low.row, offset.column - low.column});
  };
}

Exprs TileBuilder::loadRun(const SharedTile &from, Expr row, Expr column, int64_t count) {
  Expr first = addressIn(from, row + from.first.row, column + from.first.column);
  return loadAligned(from.array, first, count);
}

void TileBuilder::storeElement(const SharedTile &to, Expr row, Expr column, Expr value) {
  store(to.array, addressIn(to, row + to.first.row, column + to.first.column), value);
}

void TileBuilder::barrier() {
  if (mma.hasWgmma || mma.hasTma)
    simt::FenceOp::create(ops(), location());
  KernelBuilder::barrier();
}

} // namespace lfc::codegen::tiles
