#include "codegen/tiles/Pipeline.h"
#include "codegen/tiles/matmul/MatmulKernel.h"

using namespace mlir;
using namespace lfc::codegen::tiles;

namespace lfc::codegen::matmul {
namespace {

/// The rows of a thread's patch of a tile that is transposed on its way: 8 bytes of a fragment.
constexpr int64_t patchRows = 4;

std::pair<int64_t, int64_t> columnFirst(Offset offset) { return {offset.column, offset.row}; }

/// Each thread holds patches of `patchRows` x `run`. Four neighbours share a sector of each row,
/// and the next follow down the rows, which spreads their transposed stores over the banks.
Layout patchLayout(int64_t rows, int64_t columns, int64_t run, int64_t threads) {
  Layout patches = Layout::coalesced(rows / patchRows, columns, run, threads);
  Layout layout{rows, columns, patches.threads, {}};
  std::ranges::sort(layout.threads.begin() + 2, layout.threads.end(), {}, columnFirst);
  for (Offset &step : layout.threads)
    step.row *= patchRows;
  for (size_t first = 0; first < patches.registers.size(); first += run)
    for (int64_t row = 0; row < patchRows; ++row)
      for (Offset offset : ArrayRef(patches.registers).slice(first, run))
        layout.registers.push_back({offset.row * patchRows + row, offset.column});
  return layout;
}

/// The same tile, with neighbours in a column in neighbouring registers.
RegisterTile orderedByColumns(const RegisterTile &tile) {
  RegisterTile ordered = tile;
  std::ranges::sort(ordered.layout.registers, {}, columnFirst);
  for (auto [value, offset] : llvm::zip_equal(ordered.values, ordered.layout.registers))
    value = tile.values[tile.registerOf(offset)];
  return ordered;
}

/// What a prologue's elementwise ops read from its inputs.
SmallVector<Value> loadedValuesOf(const KernelPlan &plan) {
  SmallVector<Value> loaded;
  for (Operation &op : plan.getBody()) {
    if (!graph::isComputing(&op) || !op.hasTrait<OpTrait::Elementwise>())
      continue;
    for (Value operand : op.getOperands()) {
      if (auto widened = operand.getDefiningOp<arith::ExtFOp>())
        operand = widened.getIn();
      if (isa_and_present<BlockArgument>(graph::sourceOf(operand)) && plan.spansDomain(operand))
        loaded.push_back(operand);
    }
  }
  return loaded;
}

/// Brings one operand's tiles into the pipeline's stages. A tile's *lines* are a's rows, or b's
/// columns; it has `side` of them from each of `starts` on.
class OperandLoader {
public:
  OperandLoader(MatmulKernel &kernel, Pipeline &pipeline, const Operand &operand, Exprs starts,
                int64_t side)
      : kernel(kernel), tiles(kernel.tiles), operand(operand), starts(std::move(starts)),
        side(side), depth(kernel.sizes.depth), storedRows(graph::shapeOf(operand.view).end()[-2]),
        storedColumns(graph::shapeOf(operand.view).back()),
        transposes(operand.rowsAreDepth && !tiles.limits.hasAsyncCopies) {
    int64_t lines = side * std::ssize(this->starts);
    staged = operand.rowsAreDepth && !transposes ? pipeline.add(depth, lines).transposed()
                                                 : pipeline.add(lines, depth);
    staged.holdsFp8 = kernel.problem.isFp8();
    // Rows that are the same in every round are looked up once.
    if (isGathered() && !operand.rowsAreDepth)
      for (Expr start : this->starts)
        fixedRows.push_back(lookUpRows(start));
  }

  /// As [lines, depth].
  SharedTile tileIn(const Stage &stage) const { return stage(staged); }

  void fetch(Expr at, Fetch &fetch) const {
    for (auto [part, start] : llvm::enumerate(starts)) {
      SharedTile to = staged.slice({static_cast<int64_t>(part) * side, 0}, side, depth);
      Expr row = start, column = at;
      if (operand.rowsAreDepth) {
        to = to.transposed();
        std::swap(row, column);
      }
      if (operand.isComputed()) {
        compute(fetch, row, column, to);
        continue;
      }
      GlobalTile from = isGathered() ? gathered(part, row, column) : inPlace(row, column);
      if (transposes) {
        RegisterTile loaded = tiles.loadRaw(from, layoutFor(from.accessWidth()));
        fetch.compute([loaded] { return orderedByColumns(loaded); }, to);
      } else {
        fetch.copy(from, to);
      }
    }
  }

private:
  bool isGathered() const { return operand.prologue && !operand.isComputed(); }

  /// From where the stored rows must arrive as zeros.
  Expr rowEnd() const { return kernel.block.depthEnd.value_or(storedRows); }

  /// In which threads hold one part of a tile as it is stored, in runs of up to `width`.
  Layout layoutFor(int64_t width) const {
    if (!operand.rowsAreDepth)
      return Layout::coalesced(side, depth, width, kernel.threads());
    if (!transposes)
      return Layout::coalesced(depth, side, width, kernel.threads());
    int64_t run = std::clamp<int64_t>(depth * side / (patchRows * kernel.threads()), 1, width);
    return patchLayout(depth, side, operand.isComputed() ? width : run, kernel.threads());
  }

  GlobalTile inPlace(Expr row, Expr column) const {
    GlobalTile tile = kernel.tileOf(operand.view, row, column);
    return kernel.block.depthEnd ? tile.endingAt(rowEnd()) : tile;
  }

  /// The number of a row among those of all the operand's matrices.
  Expr rowInAll(Expr row) const {
    row = min(row, storedRows - 1);
    return operand.view.getType().getRank() == 3 ? kernel.block.matrix * storedRows + row : row;
  }

  GlobalTile tableFrom(Expr column) const {
    auto table = cast<View>(
        operand.prologue.launch.getInputs()[exec::gatherOf(operand.prologue.kernel)->second]);
    GlobalTile tile = kernel.tileOf(table, 0, 0);
    auto type = MemRefType::get({table.getType().getNumElements() / storedColumns, storedColumns},
                                table.getType().getElementType());
    return {tile.array, type, {tiles.constant(0), column}, 0, tile.alignment};
  }

  /// Where in the table each of the rows lies that this thread copies.
  RegisterTile lookUpRows(Expr first) const {
    Value ids = exec::gatherOf(operand.prologue.kernel)->first.getIds();
    FusionEvaluator evaluator(kernel, operand.prologue, storedColumns);
    return tiles.map(layoutFor(tableFrom(0).accessWidth()).perRow(), [&](const Element &element) {
      Value row = rowInAll(first + element.row()).emit(tiles);
      const IndexMath &index = evaluator->index;
      Value id = evaluator->emit(ids, {index.delinearize(index.from(row), graph::shapeOf(ids))});
      return toIndex({tiles, id}) * storedColumns;
    });
  }

  GlobalTile gathered(size_t part, Expr row, Expr column) const {
    RegisterTile distances = operand.rowsAreDepth ? lookUpRows(row) : fixedRows[part];
    return tableFrom(column).withRows([distances, row, end = rowEnd()](const Element &element) {
      return GlobalTile::Row{distances[element], row + element.row() < end};
    });
  }

  /// The loads start now, and the arithmetic follows the present round's matmuls. Outside the
  /// operand, an element is computed from the nearest inside; past the depth it then becomes zero.
  void compute(Fetch &fetch, Expr row, Expr column, const SharedTile &to) const {
    auto evaluator = std::make_shared<FusionEvaluator>(kernel, operand.prologue, storedColumns);
    int64_t width = evaluator->width();
    Layout layout = layoutFor(width);
    SmallVector<Value> loaded = loadedValuesOf(evaluator->plan());
    bool isRagged = kernel.problem.depth % depth != 0 || kernel.block.depthEnd;
    SmallVector<std::pair<Position, std::optional<Expr>>> places;
    forEachRun(tiles, layout, width, [&](const Element &element, size_t) {
      Expr ownRow = row + element.row(), ownColumn = column + element.column();
      Expr first = rowInAll(ownRow) * storedColumns;
      auto &[position, counts] = places.emplace_back();
      position = evaluator->positionOf(first + min(ownColumn, storedColumns - width));
      if (isRagged)
        counts = operand.rowsAreDepth ? ownRow < rowEnd() : ownColumn < storedColumns;
      for (Value value : loaded)
        (*evaluator)->emit(value, position);
    });

    auto evaluate = [this, evaluator, layout, places] {
      RegisterTile tile;
      tile.layout = layout;
      for (const auto &[position, counts] : places) {
        Value value = (*evaluator)->emit(evaluator->plan().getResults().front(), position);
        if (counts) {
          Expr zero = tiles.create<arith::ConstantOp>(tiles.ops().getZeroAttr(value.getType()));
          value = select(*counts, {tiles, value}, zero).emit(tiles);
        }
        tile.values.append(evaluator->unpack(value));
      }
      return transposes ? orderedByColumns(tile) : tile;
    };
    fetch.compute(evaluate, to);
  }

  MatmulKernel &kernel;
  TileBuilder &tiles;
  const Operand &operand;
  Exprs starts;
  int64_t side, depth, storedRows, storedColumns;
  /// Whether the tile is turned in the registers, through which it passes anyway, so that a
  /// fragment's elements are neighbours in shared memory.
  bool transposes;
  /// As [lines, depth].
  SharedTile staged;
  SmallVector<RegisterTile, 2> fixedRows;
};

} // namespace

RegisterTile multiplyTile(MatmulKernel &kernel) {
  const Problem &problem = kernel.problem;
  const TileSizes &sizes = kernel.sizes;
  const BlockTile &block = kernel.block;
  TileBuilder &tiles = kernel.tiles;

  // A round's matmuls run on into the next where that still leaves two rounds to fetch ahead.
  bool overlaps = tiles.limits.hasWarpgroups && sizes.stages > 3 && !problem.isFp8();
  TileBuilder::Scope scope(tiles);
  Pipeline pipeline(tiles, sizes.stages, overlaps);
  Exprs columns = llvm::map_to_vector(llvm::seq(problem.parts()), [&](int64_t part) {
    return block.column + part * problem.partColumns();
  });
  OperandLoader a(kernel, pipeline, problem.a, {block.row}, sizes.rows);
  OperandLoader b(kernel, pipeline, problem.b, columns, kernel.partColumns());

  auto run = [&](RegisterTile &sums, function_ref<void(Expr, const Stage &)> multiply) {
    Expr end = block.depthEnd.value_or(tiles.constant(problem.depth));
    auto fetchBoth = [&](Expr at, Fetch &fetch) {
      a.fetch(at, fetch);
      b.fetch(at, fetch);
    };
    pipeline.run(block.depthBegin, end, sizes.depth, {&sums.values}, fetchBoth, multiply);
  };
  if (problem.isFp8()) {
    ScaledSums sums(kernel);
    run(sums.total,
        [&](Expr at, const Stage &stage) { sums.add(at, a.tileIn(stage), b.tileIn(stage)); });
    return sums.total;
  }

  RegisterTile sums(tiles.sumsLayout(sizes.rows, sizes.columns, sizes.warpColumns),
                    tiles.constant(0.0F));
  run(sums, [&](Expr, const Stage &stage) {
    tiles.startMultiply(sums, a.tileIn(stage), b.tileIn(stage).transposed());
    tiles.await(sums, overlaps ? 1 : 0);
  });
  if (overlaps)
    tiles.await(sums);
  return sums;
}

} // namespace lfc::codegen::matmul
