// A scatter-add whose result is, bit for bit, that of a plain loop over the tokens.
//
// Ids are dealt into buckets by their remainder. A block owns one bucket and one slab of columns, a
// column for each thread, so each element of the table has one owner. The block scans the ids a
// chunk at a time, lists its own tokens in order, and adds their rows.
//
// Adding them one by one would wait for memory once a token, and a common token comes thousands of
// times. So a batch of rows and table entries is loaded at once, and where an id repeats within the
// batch, its running sum is passed on in registers.

#include "codegen/gpu/KernelBuilder.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

constexpr int64_t scatterThreads = 256;
constexpr int64_t scannedPerThread = 8;
constexpr int64_t scannedPerBlock = scatterThreads * scannedPerThread;
constexpr int64_t batchSize = 16;
/// Enough to hide memory's latency; each block more reads all the ids again.
constexpr int64_t scatterBlocksPerMultiprocessor = 8;

class ScatterAdd {
public:
  ScatterAdd(const KernelSite &site, const ScatterAddProblem &problem)
      : tokens(problem.rows.getDimSize(0)), width(problem.rows.getDimSize(1)),
        skippedId(problem.skippedId), slabs(ceilDiv(width, scatterThreads)),
        buckets(std::clamp<int64_t>(
            ceilDiv(site.gpu.multiprocessors * scatterBlocksPerMultiprocessor, slabs), 1,
            std::min(problem.table.getDimSize(0), ceilDiv(tokens, batchSize)))),
        kernel(site, {problem.rows, problem.ids, problem.table}, buckets * slabs, scatterThreads),
        rows(kernel.nextArgument()), ids(kernel.nextArgument()), table(kernel.nextArgument()),
        listedTokens(kernel.sharedArray(scannedPerBlock, kernel.ops().getI32Type())),
        listedIds(kernel.sharedArray(scannedPerBlock, kernel.ops().getI32Type())) {}

  GpuKernel emit() {
    auto [bucket, slab] = delinearize(kernel.block(), {buckets, slabs});
    Expr column = slab * scatterThreads + kernel.thread();
    kernel.loop(0, tokens, scannedPerBlock, {}, [&](Expr chunk) {
      Expr count = listTokens(chunk, toWord(bucket));
      kernel.when(column < width, [&] {
        kernel.loop(0, count, batchSize, {},
                    [&](Expr first) { addBatch(chunk, first, count, column); });
      });
    });
    return kernel.kernel();
  }

private:
  /// Lists the chunk's tokens that belong to `bucket`, in order, and returns their number.
  Expr listTokens(Expr chunk, Expr bucket) {
    Expr firstOffset = kernel.thread() * scannedPerThread;
    Exprs scanned, owned;
    Expr count = kernel.constant(0);
    for (int64_t n = 0; n < scannedPerThread; ++n) {
      Expr token = chunk + firstOffset + n;
      Expr id = kernel.load(ids, min(token, tokens - 1));
      scanned.push_back(id);
      owned.push_back((token < tokens) & (id != skippedId) & (id % buckets == bucket));
      count = count + select(owned[n], 1, 0);
    }
    // Past the sum's barrier the last chunk's lists are free.
    auto [slot, total] = kernel.prefixSum(count);
    for (int64_t n = 0; n < scannedPerThread; ++n) {
      kernel.when(owned[n], [&] {
        kernel.store(listedTokens, slot, toWord(firstOffset + n));
        kernel.store(listedIds, slot, scanned[n]);
      });
      slot = slot + select(owned[n], 1, 0);
    }
    kernel.barrier();
    return total;
  }

  /// Adds the rows of the list from `first` on. A short batch reloads its last token, unused.
  void addBatch(Expr chunk, Expr first, Expr count, Expr column) {
    Exprs batchIds, terms, sums;
    auto entry = [&](Expr id) { return toIndex(id) * width + column; };
    for (int64_t n = 0; n < batchSize; ++n) {
      Expr slot = min(first + n, count - 1);
      Expr token = chunk + toIndex(kernel.load(listedTokens, slot));
      batchIds.push_back(kernel.load(listedIds, slot));
      terms.push_back(kernel.load(rows, token * width + column));
      sums.push_back(kernel.load(table, entry(batchIds[n])));
    }
    for (int64_t n = 0; n < batchSize; ++n) {
      for (int64_t earlier = 0; earlier < n; ++earlier)
        sums[n] = select(batchIds[earlier] == batchIds[n], sums[earlier], sums[n]);
      sums[n] = sums[n] + widen(terms[n]);
    }
    for (int64_t n = 0; n < batchSize; ++n)
      kernel.when(first + n < count, [&] { kernel.store(table, entry(batchIds[n]), sums[n]); });
  }

  int64_t tokens, width, skippedId, slabs, buckets;
  KernelBuilder kernel;
  Value rows, ids, table;
  /// In shared memory. A listed token is counted from its chunk's first.
  Value listedTokens, listedIds;
};

} // namespace

GpuKernel emitScatterAddKernel(const KernelSite &site, const ScatterAddProblem &problem) {
  return ScatterAdd(site, problem).emit();
}

// No id comes twice, so each element has a thread of its own.
GpuKernel emitScatterKernel(const KernelSite &site, MemRefType rows, MemRefType ids,
                            MemRefType table) {
  int64_t width = rows.getDimSize(1), slabs = ceilDiv(width, scatterThreads);
  KernelBuilder kernel(site, {rows, ids, table}, rows.getDimSize(0) * slabs, scatterThreads);
  Value source = kernel.nextArgument(), places = kernel.nextArgument();
  Value target = kernel.nextArgument();
  Expr token = kernel.block() / slabs,
       column = kernel.block() % slabs * scatterThreads + kernel.thread();
  Expr id = toIndex(kernel.load(places, token));
  kernel.when((column < width) & (id < table.getDimSize(0)), [&] {
    kernel.store(target, id * width + column, widen(kernel.load(source, token * width + column)));
  });
  return kernel.kernel();
}

} // namespace lfc::codegen
