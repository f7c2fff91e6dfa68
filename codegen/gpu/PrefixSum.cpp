#include "codegen/gpu/PrefixSum.h"

namespace lfc::codegen {

PrefixSum::PrefixSum(KernelBuilder &kernel, const GpuDescription &gpu)
    : kernel(kernel), warpWidth(gpu.warpWidth), warps(kernel.kernel().threads / warpWidth),
      warpTotals(kernel.sharedArray(warps, kernel.ops().getI32Type())) {}

PrefixSum::Sums PrefixSum::operator()(Expr count) {
  count = toWord(count);
  Expr before = toWord(kernel.constant(0));
  Expr total = before;
  for (int64_t mask = 1; mask < warpWidth; mask *= 2) {
    Expr other = kernel.shuffleXor(count, mask);
    before = before + select((kernel.thread() & mask) != 0, other, 0);
    count = count + other;
  }
  Expr ownWarp = kernel.thread() / warpWidth;
  kernel.when(kernel.thread() % warpWidth == 0, [&] { kernel.store(warpTotals, ownWarp, count); });
  kernel.barrier();
  for (int64_t warp = 0; warp < warps; ++warp) {
    Expr warpTotal = kernel.load(warpTotals, warp);
    before = before + select(warp < ownWarp, warpTotal, 0);
    total = total + warpTotal;
  }
  return {toIndex(before), toIndex(total)};
}

} // namespace lfc::codegen
