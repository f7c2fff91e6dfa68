// Terms are added to the sums where those lie, in f32, and the total is rounded once, as a library
// does it. An epilogue reads the rounded tile, so it computes what its own kernel would have.

#include "codegen/fusion/GpuFusion.h"
#include "codegen/tiles/matmul/MatmulKernel.h"

#include <numeric>

using namespace mlir;
using namespace lfc::codegen::tiles;

namespace lfc::codegen::matmul {
namespace {

/// The elements of each tensor that a warp has in flight in an epilogue. More would take more
/// registers than the sums do.
constexpr int64_t elementsInFlight = 1024;

// Loads need no branch: past an edge they read the last row or columns again, to no effect.

Expr rowInside(const MatmulKernel &kernel, Expr row) {
  const Problem &problem = kernel.problem;
  bool isRagged = problem.grouping == Grouping::Rows || problem.rows % kernel.sizes.rows != 0;
  return isRagged ? min(row, problem.rows - 1) : row;
}

Expr columnInside(const MatmulKernel &kernel, Expr column, int64_t width) {
  int64_t columns = kernel.problem.partColumns();
  return columns % kernel.partColumns() != 0 ? min(column, columns - width) : column;
}

/// sums += factor x term, which is shaped like c, or like one row of it.
void addTerm(MatmulKernel &kernel, RegisterTile &sums, View term, float factor) {
  TileBuilder &tiles = kernel.tiles;
  const Problem &problem = kernel.problem;
  SmallVector<int64_t> strides = stridesOf(term.getType());
  strides.insert(strides.begin(), 3 - strides.size(), 0);
  int64_t width = std::gcd(sums.layout.runLength(), problem.partColumns());
  width = std::gcd(width, kernel.tileOf(term, 0, 0).accessWidth());

  Expr first = kernel.block.matrix * strides[0];
  forEachRun(tiles, sums.layout, width, [&](const Element &element, size_t number) {
    Expr index = first + rowInside(kernel, kernel.block.row + element.row()) * strides[1];
    Expr column = element.column();
    if (problem.parts() > 1) {
      index = index + column / kernel.partColumns() * problem.partColumns();
      column = column % kernel.partColumns();
    }
    index = index + columnInside(kernel, kernel.block.column + column, width);
    for (Expr value : tiles.loadAligned(kernel.arrayOf(term), index, width)) {
      Expr &sum = sums.values[number++];
      sum = factor == 1 ? sum + widen(value) : multiplyAdd(widen(value), factor, sum);
    }
  });
}

GlobalTile resultAt(const MatmulKernel &kernel, Expr row, Expr column) {
  GlobalTile tile = kernel.tileOf(kernel.problem.c, row, column);
  return kernel.block.rowEnd ? tile.endingAt(*kernel.block.rowEnd) : tile;
}

/// Sums of f32 fill whole sectors as they lie.
void storeResult(MatmulKernel &kernel, const RegisterTile &sums, Expr row, Expr column) {
  GlobalTile to = resultAt(kernel, row, column);
  if (to.type.getElementType().isF32())
    kernel.tiles.store(sums, to);
  else
    kernel.tiles.storeCoalesced(sums, to);
}

/// Runs the epilogue on some rows of the staged result.
class EpilogueRows {
public:
  EpilogueRows(MatmulKernel &kernel, Expr firstRow, Expr rowEnd)
      : kernel(kernel), tiles(kernel.tiles), problem(kernel.problem),
        evaluator(kernel, problem.epilogue, problem.partColumns()), width(evaluator.width()),
        firstRow(firstRow), rowEnd(rowEnd) {}

  /// Every load precedes every store: an output may lie over an input, and all loads are then in
  /// flight together.
  void emit(const SharedTile &staged) {
    layout = Layout::coalesced(staged.rows(), kernel.partColumns(), width, kernel.threads());
    for (int64_t part = 0; part < problem.parts(); ++part)
      parts.push_back(tiles.loadRaw(
          staged.slice({0, part * kernel.partColumns()}, staged.rows(), kernel.partColumns()),
          layout));
    forEachRun(tiles, layout, width,
               [&](const Element &element, size_t number) { evaluate(element, number); });
    SmallVector<RegisterTile, 1> rowSums = llvm::map_to_vector<1>(
        problem.split.rowSums, [&](unsigned output) { return sumRows(output); });
    for (const Run &run : runs)
      tiles.when(run.isInside & tiles.isOwner(layout), [&] { store(run); });
    for (auto [number, sums] : llvm::enumerate(rowSums))
      storePartialSums(number, sums);
  }

private:
  /// One of a thread's vectors.
  struct Run {
    size_t firstRegister;
    Expr row, column, isInside;
    Position position;
  };

  ArrayRef<Expr> lanesOf(const Run &run, int64_t part) const {
    return ArrayRef(parts[part].values).slice(run.firstRegister, width);
  }

  Value outputAt(unsigned output, const Run &run) {
    return evaluator->emit(evaluator.plan().getResults()[output], run.position);
  }

  void evaluate(const Element &element, size_t number) {
    Run run{number, firstRow + element.row(), kernel.block.column + element.column()};
    Expr hasRow = run.row < rowEnd;
    run.isInside = hasRow & (run.column < problem.partColumns());
    Expr rowStart = rowInside(kernel, run.row) * problem.partColumns();
    run.position = evaluator.positionOf(rowStart + columnInside(kernel, run.column, width));
    evaluator.supply(problem.split, run.position,
                     [&](int64_t part) { return Exprs(lanesOf(run, part)); });
    for (unsigned output : problem.split.elements)
      outputAt(output, run);
    runs.push_back(run);
  }

  RegisterTile sumRows(unsigned output) {
    Value summed = evaluator.plan().getResults()[output].getDefiningOp()->getOperand(0);
    RegisterTile terms;
    terms.layout = layout;
    for (const Run &run : runs)
      for (Expr term : evaluator.unpack(evaluator->emit(summed, run.position)))
        terms.values.push_back(select(run.isInside, term, 0));
    return tiles.reduceRows(terms, [](Expr a, Expr b) { return a + b; });
  }

  void store(const Run &run) {
    for (unsigned output : problem.split.elements)
      evaluator->store(output, run.position, outputAt(output, run));
    for (int64_t part = 0; problem.storesResult && part < problem.parts(); ++part)
      tiles.storeAligned(kernel.arrayOf(problem.c),
                         run.row * problem.columns + run.column + part * problem.partColumns(),
                         lanesOf(run, part));
  }

  void storePartialSums(int64_t number, const RegisterTile &sums) {
    int64_t across = partialSumsType(problem, kernel.sizes).getDimSize(1);
    Expr first = (kernel.block.column / kernel.partColumns() + number * across) * problem.rows;
    tiles.forEach(sums.layout, [&](const Element &element) {
      Expr row = firstRow + element.row(), hasRow = row < rowEnd;
      tiles.when(hasRow & tiles.isOwner(sums.layout), [&] {
        tiles.store(kernel.arrayOf(kernel.partialSums), first + row, sums[element]);
      });
    });
  }

  MatmulKernel &kernel;
  TileBuilder &tiles;
  const Problem &problem;
  FusionEvaluator evaluator;
  int64_t width;
  Expr firstRow, rowEnd;
  Layout layout;
  SmallVector<RegisterTile, 2> parts;
  SmallVector<Run, 4> runs;
};

/// The epilogue's own kernel has a block for this very tile, so the same code runs here.
void quantizeStaged(MatmulKernel &kernel, const SharedTile &staged) {
  TileBuilder &tiles = kernel.tiles;
  const Problem &problem = kernel.problem;
  const BlockTile &block = kernel.block;
  auto partOf = [&](int64_t part) {
    return staged.slice({0, part * kernel.partColumns()}, staged.rows(), kernel.partColumns());
  };
  for (int64_t part = 0; problem.storesResult && part < problem.parts(); ++part) {
    GlobalTile to = resultAt(kernel, block.row, block.column + part * problem.partColumns());
    Layout layout = tiles.copyLayout(to, staged.rows(), kernel.partColumns());
    tiles.store(tiles.loadRaw(partOf(part), layout), to);
  }

  FusionEvaluator evaluator(kernel, problem.epilogue, problem.partColumns());
  auto narrow = [&](Expr index) { return evaluator->index.from(index.emit(tiles)); };
  auto wide = [&](Value index) { return Expr(tiles, evaluator->index.address(index)); };
  TileSite site{.thread = narrow(tiles.thread()),
                .matrix = narrow(0),
                .row = narrow(block.row),
                .column = narrow(block.column),
                .rowEnd = block.rowEnd ? narrow(*block.rowEnd) : nullptr};
  site.allocate = [&](int64_t size, Type element) { return tiles.scratch(size, element); };
  site.supply = [&](const Position &position, Value row, Value column) {
    Expr down = wide(row) - block.row, across = wide(column) - block.column;
    SmallVector<Exprs, 2> parts;
    for (int64_t part = 0; part < problem.parts(); ++part)
      parts.push_back(tiles.loadRun(partOf(part), down, across, evaluator.width()));
    evaluator.supply(problem.split, position, [&](int64_t part) { return parts[part]; });
  };
  emitTile(*evaluator.operator->(), site);
}

void runEpilogue(MatmulKernel &kernel, const RegisterTile &sums) {
  TileBuilder &tiles = kernel.tiles;
  const TileSizes &sizes = kernel.sizes;
  SharedTile staged = tiles.shared(sizes.rows, sizes.columns, graph::elementOf(kernel.problem.c));
  tiles.barrier();
  tiles.store(sums, staged);
  tiles.barrier();
  if (kernel.problem.split.quantizes)
    return quantizeStaged(kernel, staged);

  constexpr int64_t swizzledRows = 8;
  int64_t height = std::clamp<int64_t>(
      llvm::bit_floor<uint64_t>(sizes.warps * elementsInFlight / kernel.partColumns()),
      swizzledRows, sizes.rows);
  Expr rowEnd = kernel.block.rowEnd.value_or(tiles.constant(kernel.problem.rows));
  tiles.loop(0, min(rowEnd - kernel.block.row, sizes.rows), height, {}, [&](Expr first) {
    SharedTile rows = staged.slice({}, height, sizes.columns);
    rows.start = first * rows.panelColumns + rows.start;
    EpilogueRows(kernel, kernel.block.row + first, rowEnd).emit(rows);
  });
}

} // namespace

void finishTile(MatmulKernel &kernel, RegisterTile sums) {
  const Problem &problem = kernel.problem;
  const BlockTile &block = kernel.block;
  if (problem.scale != 1)
    for (Expr &sum : sums.values)
      sum = sum * problem.scale;
  if (problem.addend)
    addTerm(kernel, sums, problem.addend, problem.addendScale);
  if (problem.bias)
    addTerm(kernel, sums, problem.bias, 1);
  if (problem.accumulates)
    addTerm(kernel, sums, problem.c, 1);

  if (problem.epilogue)
    return runEpilogue(kernel, sums);
  storeResult(kernel, sums, block.row, block.column);
  if (problem.isSymmetric)
    kernel.tiles.when(block.row != block.column,
                      [&] { storeResult(kernel, sums.transposed(), block.column, block.row); });
}

} // namespace lfc::codegen::matmul
