#include "codegen/fusion/GpuFusion.h"

#include "codegen/fusion/Sweeps.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::codegen {
namespace {

constexpr int64_t accessBytes = 16;
constexpr int64_t usualBlockThreads = 256;
/// So many vectors of each tensor still fit in a thread's registers.
constexpr int64_t mostUnrolledTurns = 4;
/// Several times what can run at once, so that the last to end leave little of the GPU idle.
constexpr int64_t limitedBlocksPerMultiprocessor = 64;

struct TeamShape {
  int64_t size = 1;
  int64_t perBlock = 1;
};

/// A long row takes a block. Short ones share a block, even a warp, if all its teams can run in
/// step: shuffles need every lane.
TeamShape shapeTeams(const KernelPlan &plan, int64_t vectors, const GpuDescription &gpu) {
  if (vectors > gpu.warpWidth) {
    int64_t turns = std::min(llvm::divideCeilSigned(vectors, usualBlockThreads), mostUnrolledTurns);
    int64_t threads = llvm::alignTo(llvm::divideCeilSigned(vectors, turns), gpu.warpWidth);
    return {std::min(threads, gpu.maxBlockThreads), 1};
  }
  auto size = static_cast<int64_t>(llvm::PowerOf2Ceil(vectors));
  if (plan.rows() % plan.stripRows() == 0 && (!plan.limit() || plan.skipsItems()))
    for (int64_t threads = usualBlockThreads; threads >= gpu.warpWidth; threads /= 2)
      if (plan.strips() % (threads / size) == 0)
        return {size, threads / size};
  return {gpu.warpWidth, 1};
}

/// One vector for each thread hides too little of the memory's latency.
int64_t turnsInFlightFor(const KernelPlan &plan) {
  int64_t inputs = llvm::count_if(plan.getBody().getArguments(), [&](Value input) {
    return typeOf(input).getNumElements() >= plan.rows() * plan.columns();
  });
  return std::max<int64_t>(1, mostUnrolledTurns / std::max<int64_t>(1, inputs));
}

/// Shuffles within each warp, and then, between warps, passes through shared memory.
void reduceOverTeam(ElementEmitter &e, gpu::GPUFuncOp function, const Team &team, int64_t warpWidth,
                    MutableArrayRef<Value> totals, ArrayRef<ReduceKind> kinds) {
  for (auto [total, kind] : llvm::zip_equal(totals, kinds))
    for (int64_t distance = std::min(team.size, warpWidth) / 2; distance > 0; distance /= 2) {
      auto other = gpu::ShuffleOp::create(e.b, total, distance, warpWidth, gpu::ShuffleMode::XOR);
      total = e.combine(kind, total, other.getShuffleResult());
    }
  int64_t warps = team.size / warpWidth;
  if (warps <= 1)
    return;

  Value shared = addSharedArray(function, warps * std::ssize(totals), e.b.getF32Type());
  e.when(e.index.isBelow(e.index.remainder(team.member, warpWidth), 1), [&] {
    for (auto [number, total] : llvm::enumerate(totals))
      e.storeFlat(shared, e.index.add(e.index.divide(team.member, warpWidth), number * warps),
                  total);
  });
  gpu::BarrierOp::create(e.b);
  for (auto [number, total, kind] : llvm::enumerate(totals, kinds)) {
    total = e.identityOf(kind, false);
    for (int64_t warp = 0; warp < warps; ++warp)
      total = e.combine(kind, total,
                        e.loadFlat(shared, e.index.constant(number * warps + warp), false));
  }
  if (e.plan.stripRows() > 1 || e.plan.limit()) // the next row writes the same slots
    gpu::BarrierOp::create(e.b);
}

/// Starting a block only to end it is not free, so a limited kernel has a small `grid`, which takes
/// turns at the blocks that are needed. Each `together` of those cover so many `elements`.
void forEachBlock(ElementEmitter &e, int64_t grid, int64_t elements, int64_t together,
                  function_ref<void(Value)> body) {
  Value own = e.index.from(gpu::BlockIdOp::create(e.b, gpu::Dimension::x));
  if (!e.plan.skipsItems())
    return body(own);
  Value needed = e.index.multiply(neededRuns(e, elements), together);
  Value span = arith::SubIOp::create(e.b, e.index.add(needed, grid - 1), own);
  e.loop(e.index.constant(0), e.index.divide(span, grid),
         [&](Value turn) { body(e.index.add(e.index.multiply(turn, grid), own)); });
}

} // namespace

GpuKernel emitGpuFusion(const KernelSite &site, exec::KernelOp op) {
  KernelPlan plan(op);
  bool byTiles = plan.getDomain().tiledMatrices > 0;
  ElementOptions options{
      .width = plan.vectorWidth(accessBytes / (plan.touchesNarrowReals() ? 2 : 4), true),
      .indexBits = plan.needsWideIndices() ? 64U : 32U,
      .aligned = true,
      .approximate = true};
  int64_t rowVectors = plan.columns() / options.width,
          vectors = plan.rows() * plan.columns() / options.width;
  bool byRows = plan.getDomain().byRows;
  TeamShape teams = byRows ? shapeTeams(plan, rowVectors, site.gpu)
                           : TeamShape{1, std::min(vectors, usualBlockThreads)};
  int64_t blocks = llvm::divideCeilSigned(byRows ? plan.strips() : vectors, teams.perBlock);
  if (byTiles) {
    teams = {Tiling::threads, 1};
    blocks = Tiling(plan).count();
  }

  int64_t grid = blocks;
  if (plan.skipsItems())
    grid = std::min(blocks, site.gpu.multiprocessors * limitedBlocksPerMultiprocessor);

  ImplicitLocOpBuilder b(site.location, op.getContext());
  SmallVector<MemRefType> arguments = plan.argumentTypes();
  GpuKernel kernel = createGpuKernel(b, site, arguments, grid, teams.size * teams.perBlock);
  ElementEmitter e(b, plan, kernel.function.getArguments().take_front(arguments.size()), options);
  Value thread = e.index.from(gpu::ThreadIdOp::create(b, gpu::Dimension::x));
  if (byTiles) {
    Tiling tiling(plan);
    forEachBlock(e, grid, scaleBlock * plan.columns(), tiling.across, [&](Value number) {
      Coordinates at = e.index.delinearize(number, {tiling.matrices, tiling.down, tiling.across});
      TileSite tile{thread, at[0], e.index.multiply(at[1], scaleBlock),
                    e.index.multiply(at[2], scaleBlock)};
      tile.allocate = [&](int64_t size, Type element) {
        return addSharedArray(kernel.function, size, element);
      };
      emitTile(e, tile);
    });
    return kernel;
  }
  // Passes on the number of each vector or strip that is this thread's team's.
  auto forEachShare = [&](function_ref<void(Value)> body) {
    forEachBlock(e, grid, teams.perBlock * (byRows ? plan.columns() : options.width), 1,
                 [&](Value block) {
                   body(teams.perBlock == 1 ? block
                                            : e.index.add(e.index.multiply(block, teams.perBlock),
                                                          e.index.divide(thread, teams.size)));
                 });
  };

  if (!byRows) {
    forEachShare([&](Value number) {
      e.when(vectors % teams.perBlock != 0 ? e.index.isBelow(number, vectors) : nullptr,
             [&] { emitElements(e, number); });
    });
    return kernel;
  }
  Team team{teams.size, e.index.remainder(thread, teams.size),
            rowVectors <= teams.size * mostUnrolledTurns, nullptr, turnsInFlightFor(plan)};
  team.reduce = [&](MutableArrayRef<Value> totals, ArrayRef<ReduceKind> kinds) {
    reduceOverTeam(e, kernel.function, team, site.gpu.warpWidth, totals, kinds);
  };
  emitStrips(e, team, forEachShare);
  return kernel;
}

} // namespace lfc::codegen
