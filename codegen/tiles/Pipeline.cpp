// Each round begins with the block's barrier. So whatever the round before it read is free, and
// what every thread has waited for is there for all: stages need no mbarriers to be handed back.

#include "codegen/tiles/Pipeline.h"

#include "codegen/gpu/simt/Simt.h"

using namespace mlir;

namespace lfc::codegen::tiles {
namespace {

constexpr int64_t mostBoxRows = 256, mostTensorMapRank = 5;

bool suitsTma(const GlobalTile &from, const SharedTile &to) {
  return !from.rowAt && from.type.getElementType().isBF16() &&
         from.type.getRank() <= mostTensorMapRank && !llvm::is_contained(stridesOf(from.type), 0) &&
         to.isSwizzled && to.first.column % to.panelColumns == 0 &&
         to.columns() % to.panelColumns == 0;
}

Value isLeader(TileBuilder &tiles) { return (tiles.thread() == 0).emit(tiles); }

} // namespace

SharedTile Stage::operator()(SharedTile tile) const {
  tile.start = number * tile.stageSize;
  return tile;
}

void Fetch::copy(const GlobalTile &from, const SharedTile &to) {
  bool isAsync = tiles.copiesAsync(from, to);
  if (isAsync && tiles.mma.hasTma && suitsTma(from, to)) {
    tensorCopies.emplace_back(from, stage(to));
  } else if (!isAsync && !isReplay) {
    RegisterTile loaded = tiles.loadRaw(from, tiles.copyLayout(from, to.rows(), to.columns()));
    compute([loaded] { return loaded; }, to);
  } else if (!isReplay) {
    tiles.copyAsync(from, stage(to), wanted);
    hasAsyncCopies = true;
  }
}

void Fetch::compute(std::function<RegisterTile()> tile, const SharedTile &to) {
  computed.emplace_back(std::move(tile), stage(to));
}

void Fetch::startTensorCopies(Value barriers) {
  if (tensorCopies.empty())
    return;
  Expr leads(tiles, isLeader(tiles));
  Value condition = (wanted ? *wanted & leads : leads).emit(tiles);
  Value barrier = stage.number.emit(tiles);
  int64_t bytes = 0;
  for (const auto &[from, to] : tensorCopies)
    bytes += to.rows() * to.columns() * elementBytesOf(to.array);
  simt::BarrierExpectOp::create(tiles.ops(), tiles.location(), barriers, barrier, condition, bytes);

  for (const auto &[from, to] : tensorCopies)
    for (int64_t row = 0; row < to.rows(); row += mostBoxRows)
      for (int64_t column = 0; column < to.columns(); column += to.panelColumns) {
        SmallVector<int64_t> box(from.type.getRank(), 1), within(box.size(), 0);
        box[from.rowDimension] = std::min(mostBoxRows, to.rows() - row);
        box.back() = to.panelColumns;
        within[from.rowDimension] = row;
        within.back() = column;
        SmallVector<Value> coordinates;
        for (auto [origin, further] : llvm::zip_equal(from.origin, within))
          coordinates.push_back(toWord(tiles.constant(origin) + further).emit(tiles));
        Value index = (to.start + to.indexOf(to.first + Offset{row, column})).emit(tiles);
        simt::TmaLoadOp::create(tiles.ops(), tiles.location(), from.array, to.array, index,
                                barriers, barrier, condition, coordinates, from.type.getShape(),
                                stridesOf(from.type), box);
      }
}

void Fetch::clearTails() {
  for (const auto &[from, to] : tensorCopies) {
    if (!from.rowEnd)
      continue;
    Expr first = tiles.constant(from.origin[from.rowDimension]);
    Expr kept = max(first, *from.rowEnd) - first;
    tiles.when(kept < to.rows(), [&] {
      // A row is one stretch of each panel, whatever the swizzle does within it.
      int64_t chunks = to.panelColumns / 8;
      tiles.loop(kept * chunks + tiles.thread(), to.rows() * chunks, tiles.kernel().threads, {},
                 [&](Expr chunk) {
                   for (int64_t column = 0; column < to.columns(); column += to.panelColumns)
                     tiles.storeAligned(
                         to.array, chunk * 8 + to.start + to.indexOf(to.first + Offset{0, column}),
                         Exprs(8, 0.0F));
                 });
      tiles.barrier();
    });
  }
}

void Fetch::storeComputed() {
  for (const auto &[tile, to] : computed)
    tiles.store(tile(), to);
}

Pipeline::Pipeline(TileBuilder &tiles, int64_t stages, bool overlaps)
    : tiles(tiles), stages(stages),
      // A tile that waits in registers needs no stage meanwhile.
      distance(!tiles.limits.hasAsyncCopies             ? 1
               : overlaps && tiles.limits.hasWarpgroups ? stages - 2
                                                        : stages - 1) {
  assert(distance >= 0 && "matmuls that overlap need a stage of their own");
}

void Pipeline::run(Expr begin, Expr end, int64_t step, ArrayRef<Exprs *> variables,
                   function_ref<void(Expr, Fetch &)> fetch,
                   function_ref<void(Expr, const Stage &)> consume) {
  OpBuilder &ops = tiles.ops();
  Location location = tiles.location();
  TileBuilder::Scope scope(tiles);
  Value barriers = tiles.mma.hasTma ? tiles.scratch(stages, ops.getI64Type()) : Value();
  begin = tiles.constant(begin);
  Expr rounds = (max(begin, end) - begin + (step - 1)) / step;
  tiles.barrier();
  Operation *opening = &*std::prev(ops.getInsertionPoint());

  // What the fetches turn out to use.
  bool usesCpAsync = false, usesTma = false, usesStores = false, hasTails = false;
  auto stageOf = [&](Expr round) { return Stage{toIndex(toWord(round) % stages)}; };
  auto start = [&](Expr round, bool mayBePast) {
    Fetch own(tiles, stageOf(round), mayBePast ? std::optional(round < rounds) : std::nullopt);
    fetch(begin + (mayBePast ? min(round, rounds - 1) : round) * step, own);
    own.startTensorCopies(barriers);
    usesCpAsync = own.hasAsyncCopies;
    usesTma = !own.tensorCopies.empty();
    hasTails = llvm::any_of(own.tensorCopies,
                            [](const auto &copy) { return copy.first.rowEnd.has_value(); });
    usesStores = !own.computed.empty();
    return own;
  };
  auto commit = [&] {
    if (usesCpAsync)
      simt::CommitCopiesOp::create(ops, location);
  };
  auto meet = [&](int64_t pending) {
    if (usesCpAsync)
      simt::WaitCopiesOp::create(ops, location, pending);
    usesCpAsync || usesStores ? tiles.barrier() : tiles.KernelBuilder::barrier();
  };

  if (distance > 0)
    tiles.loop(0, distance, 1, {}, [&](Expr round) {
      tiles.when(round < rounds, [&] { start(round, false).storeComputed(); });
      commit();
    });
  if (std::exchange(tiles.hasLooseCopies, false) && !usesCpAsync)
    tiles.awaitCopies();
  tiles.loop(0, rounds, 1, variables, [&](Expr round) {
    if (distance == 0) {
      tiles.KernelBuilder::barrier();
      start(round, false).storeComputed();
      commit();
    }
    meet(std::max<int64_t>(0, distance - 1));
    std::optional<Fetch> ahead;
    if (distance > 0) {
      ahead.emplace(start(round + distance, true));
      commit();
    }
    Stage stage = stageOf(round);
    if (usesTma)
      simt::BarrierWaitOp::create(ops, location, barriers, stage.number.emit(tiles),
                                  (toWord(round) / stages & 1).emit(tiles));
    if (hasTails) {
      Fetch landed(tiles, stage, std::nullopt);
      landed.isReplay = true;
      fetch(begin + round * step, landed);
      landed.clearTails();
    }
    consume(begin + round * step, stage);
    if (distance == stages)
      tiles.KernelBuilder::barrier();
    if (ahead)
      ahead->storeComputed();
  });
  meet(0);
  if (!usesTma)
    return;

  for (int64_t stage = 0; stage < stages; ++stage)
    simt::BarrierEndOp::create(ops, location, barriers, Expr(stage).emit(tiles), isLeader(tiles));
  OpBuilder::InsertionGuard guard(ops);
  ops.setInsertionPointAfter(opening);
  for (int64_t stage = 0; stage < stages; ++stage)
    simt::BarrierInitOp::create(ops, location, barriers, Expr(stage).emit(tiles), isLeader(tiles));
  tiles.barrier();
}

} // namespace lfc::codegen::tiles
