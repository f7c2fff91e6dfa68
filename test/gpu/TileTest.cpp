#include "test/gpu/TileChain.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

namespace lfc::test {
namespace {

struct ChainCase {
  const char *target;
  int64_t queries, size;
  TileChain chain;
};

/// Of -1, 0 and 1, so that every sum is exact.
Tensor ternary(std::vector<int64_t> shape, unsigned seed) {
  Tensor tensor = Tensor::random(Element::Bf16, std::move(shape), 0, seed).aligned();
  for (int64_t index = 0; index < tensor.size; ++index)
    tensor.set(index, std::round(tensor.get(index)));
  return tensor;
}

class TileChainTest : public testing::TestWithParam<ChainCase> {};

TEST_P(TileChainTest, GivesExactSums) {
  auto [target, queries, size, chain] = GetParam();
  int64_t stored = chain.keys / 8 * 8 + 16;
  auto shape = [&](int64_t rows) {
    return chain.transposes ? std::vector{size, rows} : std::vector{rows, size};
  };
  Tensor q = ternary(shape(queries), 1), k = ternary({stored, size}, 2);
  Tensor v = ternary(shape(stored), 3);
  for (int64_t index = chain.keys * size; index < k.size; ++index)
    k.set(index, NAN);
  auto at = [&](const Tensor &tensor, int64_t row, int64_t column) {
    return tensor.get(chain.transposes ? column * tensor.shape[1] + row : row * size + column);
  };
  int64_t longest = std::max(queries, size);
  std::vector<double> expected(queries * size), expectedSums(2 * longest);
  for (int64_t query = 0; query < queries; ++query)
    for (int64_t key = 0; key < chain.keys; ++key) {
      double score = 0;
      for (int64_t column = 0; column < size; ++column)
        score += at(q, query, column) * k.get(key * size + column);
      for (int64_t column = 0; column < size; ++column)
        for (double *sum : {&expected[query * size + column], &expectedSums[query],
                            &expectedSums[longest + column]})
          *sum += score * at(v, key, column);
    }

  Kernels kernels({.target = target});
  Tensor out = Tensor(Element::Bf16, {queries, size}).aligned();
  Tensor sums = Tensor(Element::F32, {2, longest}).aligned();
  addTileChain(kernels, chain, q, k, v, out, sums);
  for (Engine engine : kernels.engines()) {
    SCOPED_TRACE(nameOf(engine));
    for (int64_t index = 0; index < out.size; ++index)
      out.set(index, NAN);
    for (int64_t index = 0; index < sums.size; ++index)
      sums.set(index, 0);
    kernels.run("chain", {q.data(), k.data(), v.data(), out.data(), sums.data()}, engine);
    expectClose(out, expected, 0, "out");
    expectClose(sums, expectedSums, 0, "sums");
  }
  if (std::string_view(target).starts_with("rocm"))
    EXPECT_FALSE(kernels.hsaco().empty());
  else if (std::string_view(target).starts_with("cuda") && !cudaToolkit().empty())
    EXPECT_FALSE(kernels.cubin().empty());
}

constexpr ChainCase chainCases[] = {
    {"cuda:sm_80", 60, 48, {.stages = 3, .keys = 100, .holdsQueries = true}},
    {"cuda:sm_80", 24, 64, {.warpColumns = 2, .stages = 1, .keys = 41, .transposes = true}},
    {"cuda:sm_80", 17, 21, {.warps = 1, .keys = 33}},
    {"cuda:sm_90", 128, 128, {.warps = 8, .stages = 3, .keys = 150}},
    {"cuda:sm_90", 120, 48, {.keys = 70, .transposes = true}},
    {"cuda:sm_90", 64, 96, {.stages = 1, .keyTile = 16, .keys = 40, .holdsQueries = true}},
    {"cuda:sm_90", 64, 128, {.warps = 8, .warpColumns = 2, .keys = 64}},
    {"cuda:sm_90", 16, 32, {.warps = 1, .keys = 0}},
    {"rocm:gfx942", 60, 48, {.keys = 70}},
    {"rocm:gfx950", 32, 64, {.warps = 2, .stages = 1, .keys = 70, .transposes = true}},
    {"maca:xcore1000", 32, 32, {.warpColumns = 2, .keys = 40, .transposes = true}},
    {"musa:mp_22", 60, 32, {.warps = 2, .keys = 70}},
    {"musa:mp_31", 30, 32, {.warps = 2, .keys = 40, .holdsQueries = true}},
};
INSTANTIATE_TEST_SUITE_P(Targets, TileChainTest, testing::ValuesIn(chainCases));

} // namespace
} // namespace lfc::test
