#include "runtime/device/host/Gemm.h"

#include "runtime/device/host/Product.h"

#include <algorithm>
#include <chrono>

namespace lfc::runtime::host {
namespace {

ProductTerms termsOf(const schema::Gemm &gemm, std::byte *arena) {
  return {.m = gemm.c()->shape()->Get(0),
          .n = gemm.c()->shape()->Get(1),
          .k = gemm.a()->shape()->Get(gemm.transpose_a() ? 0 : 1),
          .a = {matrixOf(*gemm.a(), arena), gemm.transpose_a()},
          .b = {matrixOf(*gemm.b(), arena), gemm.transpose_b()},
          .c = matrixOf(*gemm.c(), arena),
          .bias = gemm.bias() ? matrixOf(*gemm.bias(), arena) : Matrix(),
          .accumulate = gemm.accumulate()};
}

class Gemm final : public Command {
public:
  Gemm(const schema::Gemm &gemm, const Context &context)
      : product(termsOf(gemm, context.arena), context.routines) {
    product.divideAmong(context.threads);
  }

  int64_t scratchFloats() const override { return product.scratchFloats(); }

  void run(Workers &workers) const override {
    workers.forEach(product.blocks(),
                    [&](int64_t block, float *scratch) { product.compute(block, scratch); });
  }

private:
  Product product;
};

} // namespace

std::unique_ptr<Command> prepareGemm(const schema::Gemm &gemm, const Context &context) {
  return std::make_unique<Gemm>(gemm, context);
}

double measurePeakFlops(const VectorRoutines &routines, Workers &workers) {
  constexpr int64_t depth = 96, widest = 48, repeats = 256, trials = 16;
  int64_t m = routines.tileRows, n = routines.tileColumns, items = 4 * int64_t{workers.size()};
  double best = 0;
  for (int trial = 0; trial < trials; ++trial) {
    auto start = std::chrono::steady_clock::now();
    workers.forEach(items, [&](int64_t, float *) {
      alignas(64) float operands[depth * widest] = {}, sums[widest * widest];
      for (int64_t repeat = 0; repeat < repeats; ++repeat)
        routines.multiply({.m = m,
                           .n = n,
                           .k = depth,
                           .a = operands,
                           .aRowStride = depth,
                           .aDepthStride = 1,
                           .b = operands,
                           .bRowStride = n,
                           .bPanelStride = 0,
                           .c = sums,
                           .cRowStride = n});
    });
    std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2.0 * m * n * depth * repeats * items / elapsed.count());
  }
  return best;
}

} // namespace lfc::runtime::host
