#include "codegen/tiles/attention/Backward.h"

#include "codegen/tiles/attention/ScoreTile.h"
#include "codegen/tiles/attention/Sweep.h"

#include <functional>
#include <limits>
#include <numbers>

using namespace mlir;

namespace lfc::codegen::tiles {
namespace {

int64_t reachWordsOf(const AttentionProblem &problem) {
  return Reach::wordsPerInterval * (1 + problem.holes());
}

/// Of a row of dk or dv in the workspace: whole 16-byte chunks.
int64_t partColumnsOf(const AttentionProblem &problem) {
  return llvm::alignTo(problem.keySize(), 4);
}

class BackwardKernel : public AttentionKernel {
public:
  BackwardKernel(const KernelSite &site, StringRef suffix, const AttentionBackward &pass,
                 int64_t blocks, int64_t warps)
      : AttentionKernel(site, suffix, pass.gradient.forward, pass.facts, pass.gradient.operands(),
                        pass.workspaceFloats(), blocks, warps),
        pass(pass), gradient(pass.gradient), dOut(others[0]), dq(others[1]), dk(others[2]),
        dv(others[3]) {}

  /// Of the tile of queries with this i32 number.
  Expr reachIndex(Expr batch, Expr tile) const {
    Expr record = batch * ceilDiv(problem.queries(), Tiling::leastVisited) + toIndex(tile);
    return record * reachWordsOf(problem) + pass.firstReach();
  }

  /// -lse as a power of two, and delta. A query past the last gets weights of 0.
  std::pair<RegisterTile, RegisterTile> loadStatistics(const AttentionFrame &frame, Expr head,
                                                       Expr firstQuery, const Layout &perQuery) {
    RegisterTile offsets(perQuery, 0.0F), deltas(perQuery, 0.0F);
    tiles.forEach(perQuery, [&](const Element &element) {
      Expr query = firstQuery + toWord(element.row());
      Expr index = frame.lseIndex(head, min(query, frame.queries - 1));
      Expr offset = tiles.load(arguments.lse, index) * -std::numbers::log2e_v<float>;
      offsets[element] =
          select(query < frame.queries, offset, -std::numeric_limits<float>::infinity());
      deltas[element] = tiles.load(workspace, index + pass.firstDelta());
    });
    return {offsets, deltas};
  }

  /// One round's q . k and d_out . v, which are running, become p and ds. Neither is masked yet,
  /// and both lack their constant factors. `kept` may be null.
  void differentiate(const ScoreTile &tile, RegisterTile &weights, RegisterTile &gradients,
                     bool isTransposed, ScoreBits *kept, function_ref<RegisterTile()> offsets,
                     function_ref<RegisterTile()> deltas) {
    auto finish = [&](RegisterTile &dots, int64_t pending) {
      tiles.await(dots, pending);
      dots = isTransposed ? dots.transposed() : dots;
    };
    finish(weights, 1);
    RegisterTile derivatives, offset = offsets();
    tile.modify(weights, &derivatives);
    tiles.forEach(weights.layout, [&](const Element &element) {
      weights[element] =
          fastExp2(multiplyAdd(weights[element], tile.toExponent(), offset[element]));
      derivatives[element] = weights[element] * derivatives[element];
    });
    finish(gradients, 0);
    if (kept)
      kept->keepWhereSet({&weights, &gradients});
    RegisterTile delta = deltas();
    tiles.forEach(gradients.layout, [&](const Element &element) {
      gradients[element] =
          (gradients[element] * keptFactor() - delta[element]) * derivatives[element];
    });
  }

  float keptFactor() const { return 1 / (1 - problem.dropout); }

  RegisterTile scaled(const RegisterTile &tile, float factor) {
    return tiles.map(tile.layout, [&](const Element &element) { return tile[element] * factor; });
  }

  const AttentionBackward &pass;
  const AttentionGradProblem &gradient;
  Value dOut, dq, dk, dv;
};

/// A block takes one head of a tile of `queries`.
GpuKernel emitDeltasAndReaches(const KernelSite &site, const AttentionBackward &pass,
                               int64_t queries) {
  const AttentionProblem &problem = pass.gradient.forward;
  constexpr int64_t run = 8, columns = 64;
  const int64_t queryTiles = ceilDiv(problem.queries(), queries);
  const int64_t warps = ceilDiv(128, site.gpu.warpWidth);
  BackwardKernel kernel(site, "_delta", pass, problem.batch() * queryTiles * problem.heads(),
                        warps);
  TileBuilder &tiles = kernel.tiles;
  auto [batch, tile, head] =
      delinearize(tiles.block(), {problem.batch(), queryTiles, problem.heads()});
  AttentionFrame frame = kernel.frameOf(batch);
  Expr first = toWord(tile) * queries;

  auto storeDeltas = [&] {
    Layout layout = Layout::coalesced(queries, columns, run, tiles.kernel().threads);
    RegisterTile sums = tiles.reduceOwn({layout, tiles.constant(0.0F)}, std::plus<>());
    tiles.loop(0, problem.valueSize(), columns, {&sums.values}, [&](Expr column) {
      auto load = [&](Value array, MemRefType type) {
        return tiles.load(kernel.rowsOf(array, type, batch, head, first, column), layout);
      };
      RegisterTile out = load(kernel.arguments.out, problem.out);
      RegisterTile dOut = load(kernel.dOut, pass.gradient.dOut);
      tiles.forEach(layout, [&](const Element &element) {
        sums[element] = multiplyAdd(out[element], dOut[element], sums[element]);
      });
    });
    RegisterTile deltas = tiles.reduceRows(sums, std::plus<>());
    Expr writes = tiles.isOwner(deltas.layout);
    tiles.forEach(deltas.layout, [&](const Element &element) {
      Expr query = first + toWord(element.row());
      tiles.when(writes & (query < frame.queries), [&] {
        tiles.store(kernel.workspace, frame.lseIndex(toWord(head), query) + pass.firstDelta(),
                    deltas[element]);
      });
    });
  };
  auto storeReach = [&] {
    Reach reach = frame.reachOf(first, queries, site.gpu.warpWidth);
    tiles.when(tiles.thread() == 0, [&] {
      Expr index = kernel.reachIndex(batch, toWord(tile));
      for (auto [number, word] : llvm::enumerate(reach.words))
        tiles.store(kernel.workspace, index + number,
                    tiles.create<arith::BitcastOp>(tiles.ops().getF32Type(), word.emit(tiles)));
    });
  };
  tiles.when(first < frame.queries, [&] {
    storeDeltas();
    tiles.when(head == 0, storeReach);
  });
  return tiles.kernel();
}

class KeySweep : BackwardKernel {
public:
  KeySweep(const KernelSite &site, const AttentionBackward &pass, const SweepShape &shape,
           const Tiling &tiling)
      : BackwardKernel(site, "_dkv", pass, tiling.blocks(shape), tiling.warps), shape(shape),
        tiling(tiling), sweep(tiles, site.gpu, shape, tiling, Sweep::Order::FirstFirst,
                              2 * problem.queries() * (problem.keySize() + problem.valueSize()) *
                                  shape.visitedHeads),
        place(delinearize(sweep.matrix, {problem.batch(), problem.kvHeads(), pass.parts})),
        frame(frameOf(place[0])), keys{sweep.firstRow, sweep.firstRow + tiling.own},
        sums{sweep.sums(KeySide), sweep.sums(ValueSide)} {}

  GpuKernel emit() {
    tiles.when(keys.begin < frame.keys, [&] {
      accumulate();
      storeSums(KeySide, problem.scale, dk, gradient.dk);
      storeSums(ValueSide, keptFactor(), dv, gradient.dv);
    });
    return tiles.kernel();
  }

private:
  Reach loadReach(Expr tile) {
    Expr index = reachIndex(frame.batch, tile);
    Exprs words;
    for (int64_t first = 0; first < reachWordsOf(problem); first += Reach::wordsPerInterval)
      for (Expr word : tiles.loadAligned(workspace, index + first, Reach::wordsPerInterval))
        words.push_back(tiles.create<arith::BitcastOp>(tiles.ops().getI32Type(), word.emit(tiles)));
    return Reach(words);
  }

  void accumulate() {
    const int64_t queries = tiling.visited, heads = shape.visitedHeads;
    Interval met =
        hullWhere(tiles, tiles.limits.warpWidth, (frame.queries + (queries - 1)) / queries,
                  [&](Expr tile) { return loadReach(tile).meets(keys); });
    Expr firstHead = toWord(place[1] * pass.parts + place[2]) * heads;
    auto tileAt = [&](Expr round) { return met.begin + round / heads; };
    auto headAt = [&](Expr round) { return firstHead + round % heads; };
    auto visited = [&](Expr round) -> Sweep::Sources {
      Expr head = toIndex(headAt(round)), first = tileAt(round) * queries;
      return {rowsOf(arguments.q, problem.q, frame.batch, head, first),
              rowsOf(dOut, gradient.dOut, frame.batch, head, first)};
    };

    // A thread holds few keys and many queries, so what is known of each query is worked out once,
    // by any thread, and passes through shared memory while the matmuls run.
    Type f32 = tiles.ops().getF32Type();
    SharedTile offsets = tiles.shared(1, queries, f32), deltas = tiles.shared(1, queries, f32);
    ScoreBits seen(tiles, queries, tiling.own);
    std::optional<ScoreBits> kept;
    if (problem.dropout != 0)
      kept.emplace(tiles, queries, tiling.own);
    auto perQuery = [&](const SharedTile &from) {
      return tiles.load(from, sweep.scores.perColumn()).transposed();
    };

    auto body = [&](Expr round) {
      Expr head = headAt(round), first = tileAt(round) * queries;
      ScoreTile tile(
          tiles, problem, frame, [&](Expr row) { return ScoreTile::Query{head, first + row}; },
          keys);
      Reach reach = loadReach(tileAt(round));
      auto [ownOffsets, ownDeltas] =
          loadStatistics(frame, head, first,
                         Layout::coalesced(1, queries, 1, tiles.kernel().threads).transposed());
      RegisterTile weights = sweep.startDots(KeySide);
      RegisterTile gradients = sweep.startDots(ValueSide);
      tiles.store(ownOffsets.transposed(), offsets);
      tiles.store(ownDeltas.transposed(), deltas);
      Expr isMasked = reach.isWhole(keys) == 0;
      tiles.when(isMasked, [&] { tile.fillMask(seen); });
      if (kept)
        tile.fillDropout(*kept);
      tiles.barrier();
      differentiate(
          tile, weights, gradients, /*isTransposed=*/true, kept ? &*kept : nullptr,
          [&] { return perQuery(offsets); }, [&] { return perQuery(deltas); });
      tiles.when(isMasked, [&] { seen.keepWhereSet({&weights, &gradients}); },
                 {&weights.values, &gradients.values});
      sweep.startSum(sums[ValueSide], weights.transposed(), ValueSide);
      sweep.startSum(sums[KeySide], gradients.transposed(), KeySide);
      for (RegisterTile &sum : sums)
        tiles.await(sum);
    };
    sweep.run({rowsOf(arguments.k, problem.k, frame.batch, place[1], keys.begin),
               rowsOf(arguments.v, problem.v, frame.batch, place[1], keys.begin)},
              (met.end - met.begin) * heads, {&sums[KeySide].values, &sums[ValueSide].values},
              visited, body);
  }

  void storeSums(Side side, float factor, Value array, MemRefType type) {
    RegisterTile result = scaled(sums[side], factor);
    Expr column = sweep.firstColumn(side);
    if (pass.parts == 1)
      return tiles.storeCoalesced(result,
                                  rowsOf(array, type, frame.batch, place[1], keys.begin, column));
    tiles.store(result, workspaceTile({shape.matrices, 2, problem.keys(), partColumnsOf(problem)},
                                      {sweep.matrix, int{side}, toIndex(keys.begin), column}));
  }

  const SweepShape &shape;
  const Tiling &tiling;
  Sweep sweep;
  /// The sequence, the KV head, and the part of its heads.
  std::array<Expr, 3> place;
  AttentionFrame frame;
  Interval keys;
  std::array<RegisterTile, 2> sums;
};

/// A thread for each element of dk, and for dv's in the same place.
GpuKernel emitPartsSum(const KernelSite &site, const AttentionBackward &pass) {
  const AttentionProblem &problem = pass.gradient.forward;
  const int64_t elements = problem.k.getNumElements(), columns = partColumnsOf(problem);
  const int64_t warps = ceilDiv(256, site.gpu.warpWidth), threads = warps * site.gpu.warpWidth;
  BackwardKernel kernel(site, "_sum", pass, ceilDiv(elements, threads), warps);
  TileBuilder &tiles = kernel.tiles;
  Expr element = tiles.block() * threads + tiles.thread();
  std::array place =
      delinearize(element, {problem.batch(), problem.keys(), problem.kvHeads(), problem.keySize()});
  auto [batch, key, kvHead, column] = place;
  auto sum = [&](Side side, Value array, MemRefType type) {
    tiles.when((element < elements) & (column < type.getShape().back()), [&] {
      Expr total = 0.0F, index = 0;
      for (int64_t part = 0; part < pass.parts; ++part) {
        Expr matrix = (batch * problem.kvHeads() + kvHead) * pass.parts + part;
        Expr row = (matrix * 2 + int{side}) * problem.keys() + key;
        total = total + tiles.load(kernel.workspace, row * columns + column);
      }
      for (auto [coordinate, stride] : llvm::zip_equal(place, stridesOf(type)))
        index = index + coordinate * stride;
      tiles.store(array, index, total);
    });
  };
  sum(KeySide, kernel.dk, pass.gradient.dk);
  sum(ValueSide, kernel.dv, pass.gradient.dv);
  return tiles.kernel();
}

GpuKernel emitQuerySweep(const KernelSite &site, const AttentionBackward &pass,
                         const Tiling &tiling) {
  const AttentionProblem &problem = pass.gradient.forward;
  const SweepShape shape = pass.queryShape();
  BackwardKernel kernel(site, "_dq", pass, tiling.blocks(shape), tiling.warps);
  TileBuilder &tiles = kernel.tiles;
  Sweep sweep(tiles, site.gpu, shape, tiling, Sweep::Order::LastFirst,
              2 * problem.keys() * (problem.keySize() + problem.valueSize()) / problem.group());
  auto [batch, head] = delinearize(sweep.matrix, {problem.batch(), problem.heads()});
  AttentionFrame frame = kernel.frameOf(batch);
  auto ownRows = [&](Value array, MemRefType type, Expr column) {
    return kernel.rowsOf(array, type, batch, head, sweep.firstRow, column);
  };

  tiles.when(sweep.firstRow < frame.queries, [&] {
    Reach reach = frame.reachOf(sweep.firstRow, tiling.own, tiles.limits.warpWidth);
    Reach::Tiles met = reach.tilesOf(tiling.visited);
    auto [offsets, deltas] =
        kernel.loadStatistics(frame, toWord(head), sweep.firstRow, sweep.scores.perRow());
    std::optional<ScoreBits> kept;
    if (problem.dropout != 0)
      kept.emplace(tiles, tiling.own, tiling.visited);
    RegisterTile sums = sweep.sums(KeySide);

    auto visited = [&](Expr round) -> Sweep::Sources {
      Expr kvHead = head / problem.group(), first = met[round];
      return {kernel.rowsOf(kernel.arguments.k, problem.k, batch, kvHead, first),
              kernel.rowsOf(kernel.arguments.v, problem.v, batch, kvHead, first)};
    };
    auto queryAt = [&](Expr row) { return ScoreTile::Query{toWord(head), sweep.firstRow + row}; };
    auto body = [&](Expr round) {
      Expr first = met[round];
      ScoreTile tile(tiles, problem, frame, queryAt, {first, first + tiling.visited});
      RegisterTile weights = sweep.startDots(KeySide);
      RegisterTile gradients = sweep.startDots(ValueSide);
      if (kept) {
        tile.fillDropout(*kept);
        tiles.barrier();
      }
      kernel.differentiate(
          tile, weights, gradients, /*isTransposed=*/false, kept ? &*kept : nullptr,
          [&] { return offsets; }, [&] { return deltas; });
      tile.mask(gradients, 0, reach);
      sweep.startSum(sums, gradients, KeySide);
      tiles.await(sums);
    };
    sweep.run(
        {ownRows(kernel.arguments.q, problem.q, 0), ownRows(kernel.dOut, pass.gradient.dOut, 0)},
        met.count, {&sums.values}, visited, body);
    tiles.storeCoalesced(kernel.scaled(sums, problem.scale),
                         ownRows(kernel.dq, pass.gradient.dq, sweep.firstColumn(KeySide)));
  });
  return tiles.kernel();
}

} // namespace

AttentionBackward::AttentionBackward(AttentionGradProblem given, const OperandFacts &facts,
                                     const GpuDescription &gpu)
    : gradient(std::move(given)), facts(facts) {
  constexpr int64_t keysPerBlock = 128, leastKeys = 1024;
  const AttentionProblem &problem = gradient.forward;
  if (problem.keys() < leastKeys)
    return;
  int64_t blocks = problem.batch() * problem.kvHeads() * ceilDiv(problem.keys(), keysPerBlock);
  while (problem.group() % parts != 0 ||
         (parts < problem.group() && 2 * blocks * parts < 3 * gpu.multiprocessors))
    ++parts;
}

SweepShape AttentionBackward::keyShape() const {
  const AttentionProblem &problem = gradient.forward;
  return {.tensors = {{{problem.keySize(), true, true}, {problem.valueSize(), true, true}}},
          .matrices = problem.batch() * problem.kvHeads() * parts,
          .ownRows = problem.keys(),
          .typicalRows = typicalRowsOf(problem),
          .visitedHeads = problem.group() / parts,
          .otherRegisters = otherRegistersOf(problem)};
}

SweepShape AttentionBackward::queryShape() const {
  const AttentionProblem &problem = gradient.forward;
  return {.tensors = {{{problem.keySize(), true, true}, {problem.valueSize(), true, false}}},
          .matrices = problem.batch() * problem.heads(),
          .ownRows = problem.queries(),
          .typicalRows = typicalRowsOf(problem),
          .otherRegisters = otherRegistersOf(problem)};
}

int64_t AttentionBackward::firstReach() const {
  const AttentionProblem &problem = gradient.forward;
  return parts == 1 ? 0 : keyShape().matrices * 2 * problem.keys() * partColumnsOf(problem);
}

int64_t AttentionBackward::firstDelta() const {
  const AttentionProblem &problem = gradient.forward;
  return firstReach() +
         problem.batch() * ceilDiv(problem.queries(), Tiling::leastVisited) * reachWordsOf(problem);
}

int64_t AttentionBackward::workspaceFloats() const {
  const AttentionProblem &problem = gradient.forward;
  return firstDelta() + problem.batch() * problem.heads() * problem.queries();
}

SmallVector<GpuKernel> AttentionBackward::emit(const KernelSite &site, const Tiling &ofKeys,
                                               const Tiling &ofQueries) const {
  SmallVector<GpuKernel> kernels = {emitDeltasAndReaches(site, *this, ofKeys.visited),
                                    KeySweep(site, *this, keyShape(), ofKeys).emit()};
  if (parts > 1)
    kernels.push_back(emitPartsSum(site, *this));
  kernels.push_back(emitQuerySweep(site, *this, ofQueries));
  return kernels;
}

} // namespace lfc::codegen::tiles
