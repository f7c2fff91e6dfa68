#include "codegen/tiles/attention/Forward.h"

#include "codegen/tiles/attention/ScoreTile.h"
#include "codegen/tiles/attention/Sweep.h"

#include <functional>
#include <limits>
#include <numbers>

using namespace mlir;

namespace lfc::codegen::tiles {
namespace {

constexpr int64_t mostDecodedQueries = 16;
constexpr int64_t leastKeysPerSplit = 128, mostSplits = 64, splitsPerMultiprocessor = 4;

/// Each query keeps its highest exponent so far, and whatever it has summed is scaled down when
/// that rises. Starting from a finite number, one that has seen no key yet never meets inf - inf.
class RunningSoftmax {
public:
  RunningSoftmax(TileBuilder &tiles, const Layout &scores, RegisterTile zeros)
      : highest(scores.perRow(), std::numeric_limits<float>::lowest()),
        totals(tiles.reduceOwn({scores, tiles.constant(0.0F)}, std::plus<>())),
        sums(std::move(zeros)), tiles(tiles) {}

  /// Turns a tile's scores into its weights.
  void advance(RegisterTile &scores, float toExponent) {
    RegisterTile peaks = tiles.reduceRows(scores, max), negated = peaks;
    RegisterTile decay = tiles.map(highest.layout, [&](const Element &row) {
      Expr before = highest[row];
      highest[row] = max(before, peaks[row] * toExponent);
      negated[row] = highest[row] * -1.0F;
      return fastExp2(before - highest[row]);
    });
    tiles.forEach(scores.layout, [&](const Element &element) {
      scores[element] = fastExp2(multiplyAdd(scores[element], toExponent, negated[element]));
    });
    RegisterTile added = tiles.reduceOwn(scores, std::plus<>());
    tiles.forEach(highest.layout, [&](const Element &row) {
      totals[row] = multiplyAdd(totals[row], decay[row], added[row]);
    });
    scaleSums(decay);
  }

  /// Leaves the outputs, times `factor`, in `sums`, and returns lse.
  RegisterTile finish(float factor) {
    RegisterTile total = tiles.reduceRows(totals, std::plus<>());
    scaleSums(tiles.map(highest.layout, [&](const Element &row) {
      return select(total[row] == 0.0F, 0.0F, factor / total[row]);
    }));
    return tiles.map(highest.layout, [&](const Element &row) {
      return multiplyAdd(highest[row], std::numbers::ln2_v<float>, naturalLog(total[row]));
    });
  }

  /// `totals` are of this thread's keys alone.
  RegisterTile highest, totals, sums;

private:
  void scaleSums(const RegisterTile &factors) {
    tiles.forEach(sums.layout, [&](const Element &element) {
      sums[element] = sums[element] * factors[element];
    });
  }

  TileBuilder &tiles;
};

class ForwardKernel : AttentionKernel {
public:
  ForwardKernel(const KernelSite &site, const AttentionForward &pass, const SweepShape &shape,
                const Tiling &tiling)
      : AttentionKernel(site, "", pass.problem, pass.facts, pass.problem.operands(),
                        pass.workspaceFloats(), tiling.blocks(shape), tiling.warps),
        pass(pass), shape(shape), tiling(tiling),
        sweep(tiles, site.gpu, shape, tiling, Sweep::Order::LastFirst,
              2 * problem.keys() * (problem.keySize() + problem.valueSize()) / problem.group()),
        place(delinearize(sweep.matrix,
                          {problem.batch(), problem.heads() / pass.packedHeads, pass.splits})),
        firstHead(place[1] * pass.packedHeads), frame(frameOf(place[0])),
        rows(frame.queries * pass.packedHeads) {}

  GpuKernel emit() {
    tiles.when(sweep.firstRow < rows, [&] {
      RunningSoftmax softmax(tiles, sweep.scores, sweep.sums(ValueSide));
      attend(softmax);
      RegisterTile lse = softmax.finish(1 / (1 - problem.dropout));
      storeResults(softmax.sums, lse);
    });
    return tiles.kernel();
  }

private:
  ScoreTile::Query queryAt(Expr row) const {
    row = sweep.firstRow + row;
    return {toWord(firstHead) + row % pass.packedHeads, row / pass.packedHeads};
  }

  /// Of q or out.
  GlobalTile ownRows(Value array, MemRefType type, Expr column) {
    if (pass.packedHeads == 1)
      return rowsOf(array, type, frame.batch, firstHead, sweep.firstRow, column);
    SmallVector<int64_t> strides = stridesOf(type);
    return rowsOf(array, type, frame.batch, firstHead, toWord(tiles.constant(0)), column)
        .withRows([this, strides](const Element &element) -> GlobalTile::Row {
          Expr row = toIndex(sweep.firstRow) + element.row();
          Expr toQuery = row / pass.packedHeads * strides[1];
          return {toQuery + row % pass.packedHeads * strides[2], row < shape.ownRows};
        });
  }

  void attend(RunningSoftmax &softmax) {
    Reach reach = frame.reachOf(sweep.firstRow / pass.packedHeads,
                                pass.packedHeads > 1 ? problem.queries() : tiling.own,
                                tiles.limits.warpWidth);
    Reach::Tiles met = reach.tilesOf(tiling.visited);
    Expr share = (met.count + (pass.splits - 1)) / pass.splits;
    Expr skipped = min(toWord(place[2]) * share, met.count);
    Expr rounds = min(share, met.count - skipped);

    auto visited = [&](Expr round) {
      Expr kvHead = firstHead / problem.group(), first = met[skipped + round];
      Sweep::Sources sources = {rowsOf(arguments.k, problem.k, frame.batch, kvHead, first),
                                rowsOf(arguments.v, problem.v, frame.batch, kvHead, first)};
      // What an earlier sequence left in a KV cache may be anything.
      if (problem.cached)
        sources[ValueSide] = sources[ValueSide].endingAt(toIndex(reach.hull().end));
      return sources;
    };
    std::optional<ScoreBits> kept;
    if (problem.dropout != 0)
      kept.emplace(tiles, tiling.own, tiling.visited);
    auto body = [&](Expr round) {
      Expr first = met[skipped + round];
      ScoreTile tile(tiles, problem, frame, [&](Expr row) { return queryAt(row); },
                     {first, first + tiling.visited});
      RegisterTile weights = sweep.startDots(KeySide);
      if (kept) {
        tile.fillDropout(*kept);
        tiles.barrier();
      }
      tiles.await(weights);
      tile.modify(weights);
      tile.mask(weights, -std::numeric_limits<float>::infinity(), reach);
      softmax.advance(weights, tile.toExponent());
      if (kept)
        kept->keepWhereSet(&weights);
      sweep.startSum(softmax.sums, weights, ValueSide);
      tiles.await(softmax.sums);
    };
    sweep.run({ownRows(arguments.q, problem.q, 0)}, rounds,
              {&softmax.highest.values, &softmax.totals.values, &softmax.sums.values}, visited,
              body);
  }

  void storeResults(const RegisterTile &outputs, const RegisterTile &lse) {
    Expr column = sweep.firstColumn(ValueSide);
    if (pass.splits == 1)
      tiles.storeCoalesced(outputs, ownRows(arguments.out, problem.out, column));
    else
      tiles.store(outputs, workspaceTile({shape.matrices, shape.ownRows, problem.valueSize()},
                                         {sweep.matrix, toIndex(sweep.firstRow), column}));
    Expr writes = tiles.isOwner(lse.layout) & (sweep.slice == 0);
    tiles.forEach(lse.layout, [&](const Element &element) {
      Expr row = sweep.firstRow + toWord(element.row());
      tiles.when(writes & (row < rows), [&] {
        if (pass.splits > 1) {
          Expr first = (sweep.matrix + shape.matrices * problem.valueSize()) * shape.ownRows;
          return tiles.store(workspace, first + toIndex(row), lse[element]);
        }
        auto [head, query] = queryAt(toWord(element.row()));
        tiles.store(arguments.lse, frame.lseIndex(head, query), lse[element]);
      });
    });
  }

  const AttentionForward &pass;
  const SweepShape &shape;
  const Tiling &tiling;
  Sweep sweep;
  /// The sequence, the set of packed heads, and the split.
  std::array<Expr, 3> place;
  Expr firstHead;
  AttentionFrame frame;
  Expr rows;
};

/// A thread for each element of the output.
GpuKernel emitSplitsCombination(const KernelSite &site, const AttentionForward &pass) {
  const AttentionProblem &problem = pass.problem;
  const SweepShape shape = pass.shape();
  const int64_t size = problem.valueSize(), elements = problem.out.getNumElements();
  const int64_t warps = ceilDiv(128, site.gpu.warpWidth), threads = warps * site.gpu.warpWidth;
  AttentionKernel kernel(site, "_combine", problem, pass.facts, problem.operands(),
                         pass.workspaceFloats(), ceilDiv(elements, threads), warps);
  TileBuilder &tiles = kernel.tiles;
  Expr element = tiles.block() * threads + tiles.thread();
  tiles.when(element < elements, [&] {
    int64_t headSets = problem.heads() / pass.packedHeads;
    auto [batch, headSet, row, column] =
        delinearize(element, {problem.batch(), headSets, shape.ownRows, size});
    Expr firstRow = (batch * headSets + headSet) * (pass.splits * shape.ownRows) + row;
    auto forEachSplit = [&](Exprs &carried, function_ref<void(Expr row, Expr lse)> body) {
      tiles.loop(0, pass.splits, 1, {&carried}, [&](Expr split) {
        Expr own = firstRow + split * shape.ownRows;
        body(own, tiles.load(kernel.workspace, own + shape.matrices * shape.ownRows * size));
      });
    };
    Exprs highest = {std::numeric_limits<float>::lowest()}, sums = {0.0F, 0.0F};
    forEachSplit(highest, [&](Expr, Expr lse) { highest[0] = max(highest[0], lse); });
    forEachSplit(sums, [&](Expr own, Expr lse) {
      Expr weight = fastExp(lse - highest[0]);
      Expr output = tiles.load(kernel.workspace, own * size + column);
      sums = {sums[0] + weight, multiplyAdd(weight, output, sums[1])};
    });

    Expr head = headSet * pass.packedHeads + row % pass.packedHeads, query = row / pass.packedHeads;
    Expr index = column;
    for (auto [coordinate, stride] : llvm::zip(Exprs{batch, query, head}, stridesOf(problem.out)))
      index = index + coordinate * stride;
    tiles.store(kernel.arguments.out, index, select(sums[0] == 0.0F, 0.0F, sums[1] / sums[0]));
    tiles.when(column == 0, [&] {
      Expr place = kernel.frameOf(batch).lseIndex(toWord(head), toWord(query));
      tiles.store(kernel.arguments.lse, place, highest[0] + naturalLog(sums[0]));
    });
  });
  return tiles.kernel();
}

} // namespace

AttentionForward::AttentionForward(AttentionProblem given, const OperandFacts &facts,
                                   const GpuDescription &gpu)
    : problem(std::move(given)), facts(facts) {
  if (!problem.cached || problem.queries() > mostDecodedQueries)
    return;
  packedHeads = problem.group();
  int64_t wanted =
      splitsPerMultiprocessor * gpu.multiprocessors / (problem.batch() * problem.kvHeads());
  splits = std::clamp<int64_t>(std::min(wanted, problem.keys() / leastKeysPerSplit), 1, mostSplits);
}

SweepShape AttentionForward::shape() const {
  return {.tensors = {{{.size = problem.keySize(), .isDotted = true},
                       {.size = problem.valueSize(), .isSummed = true}}},
          .matrices = problem.batch() * problem.heads() / packedHeads * splits,
          .ownRows = problem.queries() * packedHeads,
          .typicalRows = ceilDiv(typicalRowsOf(problem), splits),
          .isForward = true,
          .otherRegisters = otherRegistersOf(problem)};
}

int64_t AttentionForward::workspaceFloats() const {
  return splits == 1 ? 0 : shape().matrices * shape().ownRows * (problem.valueSize() + 1);
}

SmallVector<GpuKernel> AttentionForward::emit(const KernelSite &site, const Tiling &tiling) const {
  SmallVector<GpuKernel> kernels = {ForwardKernel(site, *this, shape(), tiling).emit()};
  if (splits > 1)
    kernels.push_back(emitSplitsCombination(site, *this));
  return kernels;
}

} // namespace lfc::codegen::tiles
