// A block's matmul, by each warp's own instruction or by a warpgroup's.
//
// Warps take the rows of the sums in turn, one instruction's worth each, and each takes one stretch
// of the columns. That is also how wgmma lays out its sums, so nothing else depends on which runs.

#include "codegen/gpu/simt/Simt.h"
#include "codegen/tiles/TileBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <bit>

using namespace mlir;

namespace lfc::codegen::tiles {
namespace {

constexpr int64_t groupWarps = 4, groupThreadBits = 7, groupDepth = 16, mostGroupColumns = 256;

/// How the warps share a tile of sums.
struct Sharing {
  Sharing(const Layout &sums, const MmaDescription &mma)
      : steps(ArrayRef(sums.threads).drop_front(mma.c.lanes.size())),
        warpRows(int64_t{1} << llvm::count_if(steps, [](Offset step) { return step.row != 0; })),
        rowStep(warpRows * mma.m), columns(sums.columns * warpRows >> steps.size()) {}

  /// Of the bits of a warp's number.
  ArrayRef<Offset> steps;
  int64_t warpRows;
  /// From one of a warp's fragments to the one below it.
  int64_t rowStep;
  /// Of one warp.
  int64_t columns;
};

void appendFragment(Layout &layout, const FragmentLayout &fragment, Offset corner) {
  for (int64_t element = 0; element < fragment.size(); ++element)
    layout.registers.push_back(corner + FragmentLayout::placeOf(fragment.registers, element));
}

SmallVector<Value> valuesOf(KernelBuilder &kernel, ArrayRef<Expr> exprs) {
  return llvm::map_to_vector(exprs, [&](Expr expr) { return expr.emit(kernel); });
}

void assign(KernelBuilder &kernel, MutableArrayRef<Expr> exprs, ValueRange values) {
  for (auto [expr, value] : llvm::zip_equal(exprs, values))
    expr = {kernel, value};
}

Exprs packed(KernelBuilder &kernel, ArrayRef<Expr> elements) {
  Type bf16 = kernel.ops().getBF16Type();
  auto half = [&](Expr element) {
    Value value = element.emit(kernel);
    return value.getType() == bf16 ? value
                                   : kernel.create<arith::TruncFOp>(bf16, value).emit(kernel);
  };
  Exprs words;
  for (size_t first = 0; first < elements.size(); first += 2) {
    Value low = half(elements[first]), high = half(elements[first + 1]);
    words.push_back(kernel.create<simt::PackOp>(kernel.ops().getI32Type(), low, high));
  }
  return words;
}

/// Whether wgmma can read `tile`, [m or n, k], in pieces that start at multiples of `piece` rows.
bool suitsDescriptor(const SharedTile &tile, int64_t piece) {
  if (!tile.isTransposed)
    return tile.isSwizzled && tile.first.column % groupDepth == 0;
  return tile.isSwizzled && tile.first.column % tile.panelColumns == 0 &&
         (piece == tile.rows() || piece % tile.panelColumns == 0);
}

/// An operand of `simt.wgmma`: the rows from `ownRow` + `row` on of `tile`, [m or n, k].
struct Descriptor {
  Descriptor() = default;
  Descriptor(const SharedTile &tile, Expr ownRow, int64_t row)
      : array(tile.array),
        layout{tile.panelColumns, tile.panelRows * tile.panelColumns, tile.isTransposed} {
    Expr index = ownRow * (tile.isTransposed ? tile.panelRows : tile.panelColumns) + tile.start;
    start = index.emit(*index.builder());
    for (int64_t k = 0; k < tile.columns(); k += groupDepth)
      steps.push_back(
          tile.indexOf(tile.first + (tile.isTransposed ? Offset{k, row} : Offset{row, k})));
  }

  Value array, start;
  SmallVector<int64_t> steps, layout;
};

int64_t groupColumnsOf(const Sharing &sharing) {
  return sharing.columns / ceilDiv(sharing.columns, mostGroupColumns);
}

} // namespace

//===-- Layouts --===//

Layout TileBuilder::sumsLayout(int64_t rows, int64_t columns, int64_t warpColumns) const {
  int64_t rowStep = kernel().threads / limits.warpWidth / warpColumns * mma.m;
  int64_t ownColumns = columns / warpColumns;
  assert(rowStep > 0 && rows % rowStep == 0 && columns % (warpColumns * mma.n) == 0 &&
         "each warp needs whole fragments");
  Layout layout{rows, columns, {mma.c.lanes.begin(), mma.c.lanes.end()}, {}};
  for (int64_t step = mma.m; step < rowStep; step *= 2)
    layout.threads.push_back({step, 0});
  for (int64_t step = ownColumns; step < columns; step *= 2)
    layout.threads.push_back({0, step});
  for (int64_t row = 0; row < rows; row += rowStep)
    for (int64_t column = 0; column < ownColumns; column += mma.n)
      appendFragment(layout, mma.c, {row, column});
  return layout;
}

Layout TileBuilder::leftLayout(const Layout &sums, int64_t begin, int64_t end) const {
  Sharing sharing(sums, mma);
  Layout layout{sums.rows, end, {mma.a.lanes.begin(), mma.a.lanes.end()}, {}};
  for (Offset step : sharing.steps)
    layout.threads.push_back({step.row, 0});
  for (int64_t k = begin; k < end; k += mma.k)
    for (int64_t row = 0; row < sums.rows; row += sharing.rowStep)
      appendFragment(layout, mma.a, {row, k});
  return layout;
}

Layout TileBuilder::rightLayout(const Layout &sums, int64_t k) const {
  Sharing sharing(sums, mma);
  Layout layout{sums.columns, k + mma.k, {mma.b.lanes.begin(), mma.b.lanes.end()}, {}};
  for (Offset step : sharing.steps)
    layout.threads.push_back({step.column, 0});
  for (int64_t column = 0; column < sharing.columns; column += mma.n)
    appendFragment(layout, mma.b, {column, k});
  return layout;
}

//===-- Operands --===//

Exprs TileBuilder::loadWords(const SharedTile &tile, const Layout &layout) {
  if (!mma.hasLdmatrix || tile.panelColumns % 8 != 0)
    return packed(*this, loadRaw(tile, layout).values);

  // Each word is a matrix of 8 x 8, and one instruction loads up to four. Eight lanes name the
  // stored rows of each.
  Layout stored = tile.isTransposed ? layout.transposed() : layout;
  ArrayRef<Offset> registers = stored.registers;
  auto stepTo = [&](size_t element) {
    Offset other = registers[element < registers.size() ? element : 0];
    return Offset{other.row - registers[0].row, other.column - registers[0].column};
  };
  llvm::copy(SmallVector<Offset>{{1, 0}, {2, 0}, {4, 0}, stepTo(2), stepTo(4)},
             stored.threads.begin());
  auto indexOf = addressing(tile, stored.threads);
  Exprs words;
  for (size_t first = 0; first < registers.size(); first += 8) {
    SmallVector<Type> types(std::min<size_t>(4, (registers.size() - first) / 2),
                            ops().getI32Type());
    auto load = simt::LdmatrixOp::create(ops(), location(), types, tile.array,
                                         indexOf(registers[first]).emit(*this), tile.isTransposed);
    for (Value word : load.getWords())
      words.emplace_back(*this, word);
  }
  return words;
}

Fragments TileBuilder::operand(const SharedTile &a, const Layout &sums) {
  Fragments fragments{leftLayout(sums, 0, a.columns()), {}};
  fragments.words = loadWords(a, fragments.layout);
  return fragments;
}

Fragments TileBuilder::operand(const RegisterTile &a, const Layout &sums) {
  Layout layout = leftLayout(sums, 0, a.layout.columns);
  if (layout.threads != a.layout.threads) {
    Scope scope(*this);
    return operand(staged(a, ops().getBF16Type()), sums);
  }
  auto elementAt = [&](Offset offset) { return a.values[a.registerOf(offset)]; };
  return {layout, packed(*this, llvm::map_to_vector(layout.registers, elementAt))};
}

//===-- Matmuls --===//

void TileBuilder::multiplyByWarps(RegisterTile &sums, function_ref<Exprs(int64_t k)> left,
                                  const SharedTile &b) {
  assert(b.rows() % mma.k == 0 && b.columns() == sums.layout.columns);
  // This one makes no group for `await` to count, so none may be left before it.
  if (mma.hasWgmma && kernel().threads >= groupWarps * limits.warpWidth)
    waitForWarpgroups(sums, 0);
  size_t aWords = mma.a.size() / 2, bWords = mma.b.size() / 2;
  SmallVector<Type> types(mma.c.size(), ops().getF32Type());
  for (int64_t k = 0; k < b.rows(); k += mma.k) {
    SmallVector<Value> rows = valuesOf(*this, left(k));
    SmallVector<Value> columns =
        valuesOf(*this, loadWords(b.transposed(), rightLayout(sums.layout, k)));
    MutableArrayRef<Expr> rest = sums.values;
    for (size_t row = 0; row < rows.size(); row += aWords)
      for (size_t column = 0; column < columns.size(); column += bWords) {
        ValueRange first = ArrayRef(rows).slice(row, aWords);
        ValueRange second = ArrayRef(columns).slice(column, bWords);
        if (swapsOperands)
          std::swap(first, second);
        MutableArrayRef<Expr> own = rest.take_front(types.size());
        rest = rest.drop_front(types.size());
        SmallVector<Value> before = valuesOf(*this, own);
        assign(*this, own,
               simt::MmaOp::create(ops(), location(), types, first, second, before, b.holdsFp8)
                   .getD());
      }
  }
}

bool TileBuilder::usesWarpgroups(const Layout &sums) const {
  return mma.hasWgmma && Sharing(sums, mma).warpRows >= groupWarps;
}

bool TileBuilder::suitsWarpgroups(const Layout &sums, const SharedTile &b) const {
  Sharing sharing(sums, mma);
  int64_t piece = groupColumnsOf(sharing);
  return usesWarpgroups(sums) && sharing.columns % piece == 0 && piece % mma.n == 0 &&
         suitsDescriptor(b.transposed(), piece);
}

void TileBuilder::multiplyByWarpgroups(RegisterTile &sums, const Fragments *inRegisters,
                                       const SharedTile *inShared, const SharedTile &b,
                                       bool overwrites) {
  Sharing sharing(sums.layout, mma);
  auto groupSteps = sums.layout.threads;
  std::fill_n(groupSteps.begin(), groupThreadBits, Offset());
  auto [ownRow, ownColumn] = originOf(groupSteps);
  int64_t piece = groupColumnsOf(sharing), repeats = sums.layout.rows / sharing.rowStep;
  size_t aWords = mma.a.size() / 2;
  SmallVector<Type> types(piece / 2, ops().getF32Type());

  MutableArrayRef<Expr> rest = sums.values;
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    Descriptor left;
    SmallVector<Value> words;
    if (inShared)
      left = {*inShared, ownRow, repeat * sharing.rowStep};
    else
      for (size_t first = repeat * aWords; first < inRegisters->words.size();
           first += repeats * aWords)
        words.append(valuesOf(*this, ArrayRef(inRegisters->words).slice(first, aWords)));
    for (int64_t column = 0; column < sharing.columns; column += piece) {
      Descriptor right(b.transposed(), ownColumn, column);
      MutableArrayRef<Expr> own = rest.take_front(types.size());
      rest = rest.drop_front(types.size());
      SmallVector<Value> before;
      if (!llvm::all_of(own, std::mem_fn(&Expr::isZero)))
        before = valuesOf(*this, own);
      assign(*this, own,
             simt::WgmmaOp::create(ops(), location(), types, before, words, left.array, left.start,
                                   right.array, right.start, left.steps, left.layout, right.steps,
                                   right.layout, /*commits=*/rest.empty(), b.holdsFp8, overwrites)
                 .getD());
    }
  }
}

void TileBuilder::startMultiply(RegisterTile &sums, const SharedTile &a, const SharedTile &b) {
  assert(a.rows() == sums.layout.rows && a.columns() == b.rows());
  if (!suitsWarpgroups(sums.layout, b))
    return multiplyByWarps(
        sums, [&](int64_t k) { return loadWords(a, leftLayout(sums.layout, k, k + mma.k)); }, b);
  if (!suitsDescriptor(a, groupWarps * mma.m))
    return startMultiply(sums, operand(a, sums.layout), b);
  multiplyByWarpgroups(sums, nullptr, &a, b);
}

void TileBuilder::multiplyOver(RegisterTile &sums, const SharedTile &a, const SharedTile &b) {
  if (suitsWarpgroups(sums.layout, b) && suitsDescriptor(a, groupWarps * mma.m)) {
    multiplyByWarpgroups(sums, nullptr, &a, b, /*overwrites=*/true);
    return await(sums);
  }
  sums = {sums.layout, 0.0F};
  multiply(sums, a, b);
}

void TileBuilder::startMultiply(RegisterTile &sums, const Fragments &a, const SharedTile &b) {
  assert(a.layout == leftLayout(sums.layout, 0, b.rows()));
  if (suitsWarpgroups(sums.layout, b))
    return multiplyByWarpgroups(sums, &a, nullptr, b);
  size_t each = a.words.size() / (b.rows() / mma.k);
  multiplyByWarps(
      sums, [&](int64_t k) { return Exprs(ArrayRef(a.words).slice(k / mma.k * each, each)); }, b);
}

void TileBuilder::waitForWarpgroups(RegisterTile &sums, int64_t pending) {
  SmallVector<Value> running = valuesOf(*this, sums.values);
  assign(
      *this, sums.values,
      simt::WaitWgmmaOp::create(ops(), location(), ValueRange(running).getTypes(), running, pending)
          .getFinished());
}

void TileBuilder::await(RegisterTile &sums, int64_t pending) {
  if (usesWarpgroups(sums.layout))
    waitForWarpgroups(sums, pending);
}

} // namespace lfc::codegen::tiles
