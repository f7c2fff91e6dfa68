// The sums along a chunk: of the decays before the matmuls, and of their gradient's terms after.
//
// Call d_output[t] . (what token s adds to output[t]) the *term* of the pair s <= t. The gradient
// of log_decay[u] is the sum of the terms with s < u <= t. Within u's chunk, that is
//
//     the sum over t >= u of asLater[t] - (asEarlier[t] - leaving[t])
//   + the sum over s < u of leaving[s] + passing
//
// `asLater` and `asEarlier` sum all of a token's terms in that role, `leaving` those whose later
// token is in a later chunk, and `passing` those that have neither token in this one. What cancels
// here was rounded alike on both sides, and nothing cancels between chunks.

#include "codegen/tiles/scan/ChunkKernel.h"
#include "codegen/tiles/scan/ScanKernels.h"

#include <numbers>

using namespace mlir;

namespace lfc::codegen::scan {
namespace {

/// Neighbouring lanes share an item, each with a run of its tokens.
class ItemSweep {
public:
  ItemSweep(const KernelSite &site, StringRef suffix, const Plan &plan)
      : run(std::min<int64_t>(plan.tokens / 4, 8)), lanes(plan.tokens / run),
        threads(std::min<int64_t>(site.gpu.warpWidth * 4, 128)),
        kernel(site, suffix, plan, ceilDiv(plan.items() * lanes, threads),
               threads / site.gpu.warpWidth) {
    // Lanes past the last item repeat it, since all of a warp take part in a shuffle.
    Expr number = (kernel.block() * threads + kernel.thread()) / lanes;
    exists = number < plan.items();
    item = min(number, plan.items() - 1);
    auto coordinates = delinearize(item, {plan.batch, plan.chunks, plan.heads});
    chunk = {coordinates[0], coordinates[1]};
    head = coordinates[2];
    first = kernel.thread() % lanes * run;
  }

  Exprs forEachToken(function_ref<Expr(int64_t)> body) const {
    return llvm::map_to_vector(llvm::seq(run), body);
  }
  Expr tokenAt(int64_t i) const { return kernel.firstTokenOf(chunk) + first + i; }
  Expr isReal(int64_t i) const { return tokenAt(i) < kernel.at.realTokens; }
  /// Within the tensors, even if it is not real.
  Expr clampedAt(int64_t i) const { return min(tokenAt(i), kernel.plan.length - 1); }

  /// For each token, the combination of all of the item's that come before it in that direction.
  Exprs before(ScanDirection direction, Exprs values, float none,
               function_ref<Expr(Expr, Expr)> combine) {
    bool isForward = direction == ScanDirection::Forward;
    if (!isForward)
      std::ranges::reverse(values);
    Expr total = values.front(), earlier = kernel.constant(none);
    for (Expr value : llvm::drop_begin(values))
      total = combine(total, value);
    for (int64_t mask = 1; mask < lanes; mask *= 2) {
      Expr other = kernel.shuffleXor(total, mask);
      Expr follows = (kernel.thread() & mask) == (isForward ? mask : 0);
      earlier = select(follows, combine(other, earlier), earlier);
      total = combine(total, other);
    }
    for (Expr &value : values)
      value = std::exchange(earlier, combine(earlier, value));
    if (!isForward)
      std::ranges::reverse(values);
    return values;
  }

  Expr indexIn(const Section &section, int64_t row, Expr column) {
    return kernel.arrayOf(section).indexOf({item + section.first, row, column});
  }

  /// `count` neighbours in a row of the item's matrix, summed over its rows.
  Exprs sumRows(const Section &section, Expr column, int64_t count) {
    Exprs sums(count, 0.0F);
    int64_t width = std::min(count, vectorWidth);
    for (int64_t row = 0; row < section.type.getDimSize(1); ++row)
      for (int64_t i = 0; i < count; i += width)
        for (auto [j, term] : llvm::enumerate(kernel.loadAligned(
                 kernel.arrayOf(section).array, indexIn(section, row, column + i), width)))
          sums[i + j] = sums[i + j] + term;
    return sums;
  }

  void store(Factor factor, ArrayRef<Expr> values) {
    const Section &section = kernel.plan.factors;
    kernel.when(exists, [&] {
      for (int64_t i = 0; i < run; i += vectorWidth)
        kernel.storeAligned(kernel.arrayOf(section).array,
                            indexIn(section, static_cast<int64_t>(factor), first + i),
                            values.slice(i, vectorWidth));
    });
  }

  static constexpr int64_t vectorWidth = 4;
  int64_t run, lanes, threads;
  ChunkKernel kernel;
  ChunkKernel::Chunk chunk;
  Expr item, exists, head;
  Expr first; ///< of this lane's tokens, in the chunk
};

} // namespace

GpuKernel emitDecays(const KernelSite &site, const Plan &plan) {
  using enum ScanDirection;
  ItemSweep sweep(site, "_decays", plan);
  const ScanArguments &at = sweep.kernel.at;
  auto read = [&](const StridedArray &tensor, float absent, float scale = 1) {
    return sweep.forEachToken([&](int64_t i) {
      Expr value = tensor
                       ? tensor.load({sweep.chunk.sequence, sweep.clampedAt(i), sweep.head}) * scale
                       : Expr(absent);
      return select(sweep.isReal(i), value, 0.0F);
    });
  };
  Exprs own =
      read(plan.decaysByChannel() ? StridedArray() : at.logDecay, 0, std::numbers::log2e_v<float>);
  Exprs logs = sweep.before(Forward, own, 0, std::plus<>());
  for (auto [log, last] : llvm::zip_equal(logs, own))
    log = log + last;
  Exprs after = sweep.before(Backward, own, 0, std::plus<>());
  Exprs fromStart = llvm::map_to_vector(logs, fastExp2),
        toEnd = llvm::map_to_vector(after, fastExp2);

  if (at.positions) {
    Exprs place = sweep.forEachToken([&](int64_t i) { return toReal(sweep.first + i); });
    auto starts = [&](float otherwise) {
      return sweep.forEachToken([&](int64_t i) {
        Expr position = at.positions.load({sweep.chunk.sequence, sweep.clampedAt(i)});
        return select(sweep.isReal(i) & (position == 0), place[i], otherwise);
      });
    };
    auto beyond = static_cast<float>(plan.tokens);
    Exprs here = starts(-1), latest = sweep.before(Forward, here, -1, max);
    Exprs next = sweep.before(Backward, starts(beyond), beyond, min);
    for (int64_t i = 0; i < sweep.run; ++i) {
      Expr start = max(latest[i], here[i]);
      fromStart[i] = select(start < 0.0F, fromStart[i], start - place[i] - 1.0F);
      toEnd[i] = select(next[i] < beyond, place[i] - next[i], toEnd[i]);
    }
  }
  sweep.store(Factor::Log, logs);
  sweep.store(Factor::FromStart, fromStart);
  sweep.store(Factor::ToEnd, toEnd);
  sweep.store(Factor::Step, read(plan.isDelta ? StridedArray() : at.step, 1));
  if (plan.isDelta)
    sweep.store(Factor::Beta, llvm::map_to_vector(read(at.step, 0),
                                                  [](Expr beta) { return max(beta, 0x1p-40F); }));
  sweep.store(Factor::Skip, read(at.skip, 0));
  return sweep.kernel.kernel();
}

GpuKernel emitDecayGradient(const KernelSite &site, const Plan &plan) {
  ItemSweep sweep(site, "_d_decays", plan);
  ChunkKernel &kernel = sweep.kernel;
  auto terms = [&](const Section &section) {
    return sweep.sumRows(section, sweep.first, sweep.run);
  };
  Exprs later = terms(plan.asLater), earlier = terms(plan.asEarlier), leaving = terms(plan.leaving);
  Exprs own = sweep.forEachToken([&](int64_t i) { return later[i] - (earlier[i] - leaving[i]); });
  Exprs after = sweep.before(ScanDirection::Backward, own, 0, std::plus<>());
  Exprs left = sweep.before(ScanDirection::Forward, leaving, 0, std::plus<>());

  int64_t share = plan.passing.type.getDimSize(2) / sweep.lanes;
  Expr passing = 0.0F;
  for (Expr part : sweep.sumRows(plan.passing, kernel.thread() % sweep.lanes * share, share))
    passing = passing + part;
  passing = kernel.reduceLanes(passing, sweep.lanes, std::plus<>());

  for (int64_t i = 0; i < sweep.run; ++i)
    kernel.when(sweep.exists & sweep.isReal(i), [&] {
      kernel.at.dLogDecay.store({sweep.chunk.sequence, sweep.tokenAt(i), sweep.head},
                                (own[i] + after[i]) + (left[i] + passing));
    });
  return kernel.kernel();
}

} // namespace lfc::codegen::scan
