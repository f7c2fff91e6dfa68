// What a training run cannot show of a fusion's kernel: the work that it skips, and its vectors.

#include "test/gpu/Harness.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>

namespace lfc::test {
namespace {

class Fusion : public testing::TestWithParam<const char *> {
protected:
  Fusion() {
    for (size_t index = 0; index < x.size(); ++index)
      x[index] = index % 13;
  }

  /// Checks the first `count` rows of y against `expected`, and that few others were computed.
  void expectLimited(int64_t columns, const std::string &body, auto expected) {
    int32_t count = rows(columns) / 2 + 1;
    std::string sizes = fmt::format("{}x{}xf32", rows(columns), columns);
    runFusion(GetParam(),
              fmt::format("!all = tensor<{0}>\n!rows = tensor<{1}xf32>\n"
                          "exec.kernel @k [memref<{0}>, memref<i32>] -> [memref<{0}>] "
                          "overwrites [-1] alignment 4 attributes {{limit = {1}}} {{\n"
                          "^bb0(%x: !all, %count: tensor<i32>):\n{2}\ngraph.yield %y : !all }}",
                          sizes, rows(columns), body),
              {x.data(), &count, y.data()});
    for (int64_t index = 0; index < count * columns; ++index)
      ASSERT_EQ(y[index], expected(index)) << index;
    EXPECT_TRUE(std::all_of(y.begin() + count * columns + 1024, y.end(),
                            [](float value) { return value == untouched; }));
  }

  int64_t rows(int64_t columns) const { return std::ssize(x) / columns; }

  static constexpr float untouched = -1;
  /// So many that each of a GPU's blocks takes several turns.
  std::vector<float> x = std::vector<float>(1 << 20), y = std::vector<float>(x.size(), untouched);
};

TEST_P(Fusion, SkipsTheElementsPastItsLimit) {
  expectLimited(8, "%y = arith.mulf %x, %x : !all", [&](int64_t at) { return x[at] * x[at]; });
}

TEST_P(Fusion, SkipsTheRowsPastItsLimit) {
  constexpr int64_t columns = 1024;
  std::vector<float> sums(rows(columns));
  for (size_t index = 0; index < x.size(); ++index)
    sums[index / columns] += x[index];
  expectLimited(columns, R"(
      %sums = graph.reduce sum %x [1] : !all -> !rows
      %repeated = graph.broadcast %sums [0] : !rows -> !all
      %y = arith.addf %x, %repeated : !all)",
                [&](int64_t at) { return x[at] + sums[at / columns]; });
}

// Each row of x has a gap after it, and so has each of y.
TEST_P(Fusion, ComputesPairsInVectors) {
  int64_t grid = runFusion(GetParam(), R"(
      !part = tensor<64x32x1xf32>
      exec.kernel @k [memref<64x64xf32, strided<[80, 1]>>]
          -> [memref<64x32x2xf32, strided<[96, 2, 1]>>] overwrites [-1] alignment 4 {
      ^bb0(%x: tensor<64x64xf32>):
        %pairs = graph.reshape %x : tensor<64x64xf32> -> tensor<64x32x2xf32>
        %parts:2 = graph.split %pairs along 2 : tensor<64x32x2xf32> -> !part, !part
        %numbers = graph.iota 1 : tensor<64x32x1xi32>
        %places = arith.sitofp %numbers : tensor<64x32x1xi32> to !part
        %first = arith.mulf %parts#1, %places : !part
        %second = arith.subf %parts#0, %parts#1 : !part
        %y = graph.concat %first, %second along 2 : !part, !part -> tensor<64x32x2xf32>
        graph.yield %y : tensor<64x32x2xf32>
      })",
                           {x.data(), y.data()});
  std::vector<float> expected(y.size(), untouched);
  for (int64_t row = 0; row < 64; ++row)
    for (int64_t pair = 0; pair < 32; ++pair) {
      const float *given = &x[row * 80 + 2 * pair];
      expected[row * 96 + 2 * pair] = given[1] * pair;
      expected[row * 96 + 2 * pair + 1] = given[0] - given[1];
    }
  EXPECT_TRUE(y == expected);
  if (GetParam() != std::string("cpu"))
    EXPECT_EQ(grid, 2) << "blocks of 256 threads, each with 4 pairs";
}

INSTANTIATE_TEST_SUITE_P(, Fusion, testing::Values("cpu", "emulated:generic"));

} // namespace
} // namespace lfc::test
