// A stable sort of (token, slot) pairs by group, in one launch and without atomics.
//
// A block owns the pairs of one group within one segment of the ids. It reads all the ids to count
// the pairs that sort before its own, so it waits for no other block. Then it numbers its own in
// order, a chunk at a time. The ids are few enough to stay in cache while every block reads them.

#include "codegen/gpu/KernelBuilder.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

constexpr int64_t threads = 256;
constexpr int64_t idsPerThread = 8;
constexpr int64_t chunkSize = threads * idsPerThread;
/// Each block more reads all the ids again, so segments only make up for a lack of groups.
constexpr int64_t blocksPerMultiprocessor = 2;

/// Whole chunks.
int64_t segmentSizeFor(int64_t pairCount, int64_t groups, const GpuDescription &gpu) {
  int64_t segments = std::max<int64_t>(gpu.multiprocessors * blocksPerMultiprocessor / groups, 1);
  return ceilDiv(pairCount, segments * chunkSize) * chunkSize;
}

SmallVector<MemRefType> operandsOf(const DispatchProblem &problem) {
  Type word = problem.ids.getElementType();
  auto list = MemRefType::get({problem.ids.getNumElements()}, word);
  return {problem.ids, list, list, list, MemRefType::get({problem.groups + 1}, word)};
}

class Dispatch {
public:
  Dispatch(const KernelSite &site, const DispatchProblem &problem)
      : pairCount(problem.ids.getNumElements()), slots(problem.ids.getDimSize(1)),
        groups(problem.groups), segmentSize(segmentSizeFor(pairCount, groups, site.gpu)),
        segments(ceilDiv(pairCount, segmentSize)),
        kernel(site, operandsOf(problem), groups * segments, threads), ids(kernel.nextArgument()),
        pairs(kernel.nextArgument()), tokens(kernel.nextArgument()), places(kernel.nextArgument()),
        offsets(kernel.nextArgument()) {}

  GpuKernel emit() {
    auto [group, segment] = delinearize(kernel.block(), {groups, segments});
    Expr begin = segment * segmentSize;
    Exprs row = {countEarlier(toWord(group), begin)};
    kernel.when((segment == 0) & (kernel.thread() == 0), [&] {
      kernel.store(offsets, group, toWord(row[0]));
      kernel.when(group == 0, [&] { kernel.store(offsets, groups, pairCount); });
    });
    kernel.loop(begin, min(begin + segmentSize, pairCount), chunkSize, {&row},
                [&](Expr chunk) { row[0] = placeChunk(chunk, toWord(group), row[0]); });
    return kernel.kernel();
  }

private:
  /// A pair past the last is in no group, and sorts after all.
  Expr groupOf(Expr pair) {
    Expr id = kernel.load(ids, min(pair, pairCount - 1));
    return select(pair < pairCount, min(id, groups - 1), groups);
  }

  /// The number of pairs that are in a lower group, or in `group` and before `begin`.
  Expr countEarlier(Expr group, Expr begin) {
    Exprs count = {0};
    kernel.loop(0, pairCount, chunkSize, {&count}, [&](Expr chunk) {
      Expr bound = select(chunk < begin, group + 1, group);
      for (int64_t n = 0; n < idsPerThread; ++n)
        count[0] = count[0] + select(groupOf(chunk + kernel.thread() + n * threads) < bound, 1, 0);
    });
    return kernel.prefixSum(count[0]).second;
  }

  /// Gives the chunk's pairs of `group` the rows from `firstRow` on, and returns the next free row.
  Expr placeChunk(Expr chunk, Expr group, Expr firstRow) {
    Expr firstPair = chunk + kernel.thread() * idsPerThread;
    Exprs owned;
    Expr count = kernel.constant(0);
    for (int64_t n = 0; n < idsPerThread; ++n) {
      owned.push_back(groupOf(firstPair + n) == group);
      count = count + select(owned[n], 1, 0);
    }
    kernel.barrier();
    auto [before, total] = kernel.prefixSum(count);
    Expr row = firstRow + before;
    for (int64_t n = 0; n < idsPerThread; ++n) {
      kernel.when(owned[n], [&] {
        Expr pair = firstPair + n;
        kernel.store(pairs, row, toWord(pair));
        kernel.store(tokens, row, toWord(pair) / slots);
        kernel.store(places, pair, toWord(row));
      });
      row = row + select(owned[n], 1, 0);
    }
    return firstRow + total;
  }

  int64_t pairCount, slots, groups, segmentSize, segments;
  KernelBuilder kernel;
  Value ids, pairs, tokens, places, offsets;
};

} // namespace

GpuKernel emitDispatchKernel(const KernelSite &site, const DispatchProblem &problem) {
  return Dispatch(site, problem).emit();
}

} // namespace lfc::codegen
