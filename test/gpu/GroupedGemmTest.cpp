#include "test/gpu/Harness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace lfc::test {
namespace {

using Shape = std::vector<int64_t>;

/// a is [rows, m]; b, or c where rows are summed, is [groups, m, n] before any transposition.
struct GroupedCase {
  const char *name;
  int64_t rows, groups, m, n;
  GroupedGemmOptions options;
  Element input = Element::F32;
  Element output = Element::F32;
  Machine machine;
};

/// One kernel serves every way of sharing out the rows.
class GroupedGemm : public testing::TestWithParam<GroupedCase> {
protected:
  GroupedGemm() { kernels.addGroupedGemm(a, b, offsets, initialC, options); }

  Tensor run(const Shape &bounds) {
    for (int64_t group = 0; group <= groups; ++group)
      offsets.set(group, bounds[group]);
    Tensor c = initialC;
    kernels.run("grouped", {a.data(), b.data(), offsets.data(), c.data()});
    return c;
  }

  /// In f32 and in the kernel's order, which no tiling may change.
  std::vector<double> reference(const Shape &bounds) const {
    std::vector<double> left = a.values();
    std::vector<double> right = b.values();
    std::vector<double> c(initialC.size);
    auto add = [](double &sum, float x, float y) { sum = std::fmaf(x, y, sum); };
    for (int64_t group = 0; group < groups; ++group)
      for (int64_t row = bounds[group]; row < bounds[group + 1]; ++row)
        for (int64_t i = 0; i < m; ++i)
          for (int64_t j = 0; j < n; ++j) {
            int64_t inGroup = group * m * n + (options.transposeB ? j * m + i : i * n + j);
            if (options.sumsRows)
              add(c[inGroup], left[row * m + i], right[row * n + j]);
            else
              add(c[row * n + j], left[row * m + i], right[inGroup]);
          }
    for (int64_t index = 0; options.accumulate && index < initialC.size; ++index)
      add(c[index], initialC.get(index), 1);
    return c;
  }

  /// Offsets that rise from 0 to `rows`, with `inner(g)` between.
  Shape boundsFrom(auto inner) const {
    Shape bounds = {0};
    for (int64_t group = 1; group < groups; ++group)
      bounds.push_back(std::clamp<int64_t>(inner(group), bounds.back(), rows));
    bounds.push_back(rows);
    return bounds;
  }

  void expectRightMatmuls() {
    std::mt19937 generator(rows);
    const Shape sharings[] = {
        boundsFrom([&](int64_t g) { return g * rows / groups; }),
        // Empty groups among uneven ones; then all in the first, the middle and the last group.
        boundsFrom(
            [&](int64_t g) { return g % 3 == 2 ? 0 : generator() % (2 * g * rows / groups + 1); }),
        boundsFrom([&](int64_t) { return rows; }),
        boundsFrom([&](int64_t g) { return g <= groups / 2 ? 0 : rows; }),
        boundsFrom([&](int64_t) { return 0; }),
        // Whole tiles, and the most tiles that the rows can take.
        boundsFrom([&](int64_t g) { return g * 128; }),
        boundsFrom([&](int64_t g) { return g * 65; }),
        boundsFrom([&](int64_t g) { return g; }),
    };
    for (const Shape &bounds : sharings)
      expectClose(run(bounds), reference(bounds), 0, testing::PrintToString(bounds));
  }

  /// Emulation aborts on any access outside an argument.
  void expectToStayInside() {
    std::mt19937 generator(rows);
    const int64_t wild[] = {0, 1, rows / 2, rows - 1, rows, rows + 1, -1, INT32_MIN, INT32_MAX};
    for (int round = 0; round < 12; ++round) {
      Shape bounds(groups + 1);
      for (int64_t &bound : bounds)
        bound = wild[generator() % std::size(wild)];
      EXPECT_TRUE(run(bounds).gapsAreIntact()) << testing::PrintToString(bounds);
    }
  }

  /// A matmul with zero would let a neighbour's NaN in.
  void expectGroupsToStayApart() {
    Shape bounds = boundsFrom([&](int64_t g) { return g * rows / groups; });
    std::vector<double> expected = run(bounds).values();
    int64_t row = bounds[groups - 1];
    a.set(row * m, NAN);
    if (options.sumsRows)
      b.set(row * n, NAN);
    std::vector<double> actual = run(bounds).values();
    int64_t untouched = options.sumsRows ? (groups - 1) * m * n : row * n;
    EXPECT_TRUE(std::isnan(actual[untouched]));
    actual.resize(untouched);
    expected.resize(untouched);
    EXPECT_EQ(actual, expected);
  }

  void expectLaterRowsToBeIgnored() {
    int64_t used = rows / 2;
    Shape bounds = boundsFrom([&](int64_t g) { return g * used / groups; });
    bounds.back() = used;
    for (Tensor *operand : {&a, options.sumsRows ? &b : &a})
      for (int64_t index = used * operand->shape[1]; index < operand->size; ++index)
        operand->set(index, NAN);
    Tensor c = run(bounds);
    for (int64_t index = used * n; !options.sumsRows && index < c.size; ++index)
      c.set(index, 0);
    expectClose(c, reference(bounds), 0, "with NaNs after the last group");
  }

  int64_t rows = GetParam().rows, groups = GetParam().groups, m = GetParam().m, n = GetParam().n;
  GroupedGemmOptions options = GetParam().options;
  Shape ofGroups = options.transposeB ? Shape{groups, n, m} : Shape{groups, m, n};
  Shape shapeOfC = options.sumsRows ? ofGroups : Shape{rows, n};
  Tensor a = Tensor::random(GetParam().input, {rows, m}, 0, 1);
  Tensor b = Tensor::random(GetParam().input, options.sumsRows ? Shape{rows, n} : ofGroups, 0, 2);
  Tensor initialC = options.accumulate ? Tensor::random(GetParam().output, shapeOfC, 0, 3)
                                       : Tensor(GetParam().output, shapeOfC);
  Tensor offsets{Element::I32, {groups + 1}};
  Kernels kernels{GetParam().machine};
};

// One test, as compiling the kernel takes longer than all the checks.
TEST_P(GroupedGemm, MatchesPlainLoopsWhateverTheOffsets) {
  expectRightMatmuls();
  expectToStayInside();
  expectGroupsToStayApart();
  expectLaterRowsToBeIgnored();
}

using enum Element;

// A machine with one multiprocessor gets the large tiles.
const GroupedCase groupedCases[] = {
    {"OneElement", 1, 1, 1, 1, {}},
    {"OddSizes", 331, 6, 19, 67, {}, F32, F32, {.warpWidth = 64}},
    {"MoreGroupsThanRows", 21, 33, 16, 64, {.transposeB = true}, Bf16, F32},
    {"LargeTiles", 384, 3, 17, 131, {.transposeB = true}, Bf16, Bf16, {32, 1}},
    {"SumsOfRows", 203, 5, 67, 9, {.sumsRows = true}, F32, F32, {.warpWidth = 64}},
    {"SumsInLargeTiles",
     70,
     4,
     128,
     65,
     {.sumsRows = true, .accumulate = true},
     Bf16,
     F32,
     {32, 1}},
};

INSTANTIATE_TEST_SUITE_P(, GroupedGemm, testing::ValuesIn(groupedCases),
                         [](const auto &info) { return info.param.name; });

} // namespace
} // namespace lfc::test
