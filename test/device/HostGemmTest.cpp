#include "test/device/EveryHost.h"
#include "test/device/Reference.h"

#include <fmt/core.h>

namespace lfc::test {
namespace {

using enum ElementType;

void expectRight(const GemmCase &shape) {
  SCOPED_TRACE(fmt::format("{}x{}x{}, transposes {} {}, bias {}, accumulate {}", shape.m, shape.n,
                           shape.k, shape.transposeA, shape.transposeB, shape.bias,
                           shape.accumulate));
  Program program;
  const schema::GemmT &gemm = program.addGemm(shape);
  if (!shape.accumulate) // then c must not be read
    for (int64_t element = 0; element < elementCount(*gemm.c); ++element)
      set(program.memory, *gemm.c, element, NAN);
  Memory expected = program.memory;
  referenceGemm(expected, gemm);
  onEveryHost(
      program,
      [&](const Memory &found) {
        expectMatch(found, expected, {gemm.c.get()}, shape.output == BF16 ? 0x1p-7 : 2e-6);
      },
      shape.input == BF16);
}

TEST(HostGemm, EveryOptionAndType) {
  for (auto [input, output] : {std::pair(F32, F32), std::pair(BF16, F32), std::pair(BF16, BF16)})
    for (int options = 0; options < 16; ++options)
      expectRight({53, 70, 41, (options & 1) != 0, (options & 2) != 0, (options & 4) != 0,
                   (options & 8) != 0, input, output});
}

TEST(HostGemm, AFewRowsOfEveryKind) {
  for (int64_t m : {1, 3, 4})
    for (int options = 0; options < 8; ++options)
      expectRight({m, 203, 77, false, (options & 1) != 0, (options & 2) != 0, (options & 4) != 0});
}

TEST(HostGemm, BatchesWithScalesAndAddends) {
  for (ElementType type : {F32, BF16})
    for (int options = 0; options < 16; ++options)
      expectRight({53, 70, 41, (options & 1) != 0, (options & 2) != 0, false, false, type, type,
                   1 + 2 * (options % 3), (options & 4) != 0 ? 1.5F : 1,
                   (options & 8) != 0 ? -3.F : 0});
  expectRight({.m = 9, .n = 2100, .k = 400, .batch = 2, .scale = 2, .addendScale = 5});
}

TEST(HostGemm, EveryShapeOfEdgeTile) {
  for (int64_t m = 1; m <= 9; ++m)
    for (int64_t n : {1, 4, 8, 16, 17, 32, 33, 48, 49})
      for (bool transposed : {false, true})
        for (ElementType input : {F32, BF16})
          expectRight({m, n, m, transposed, transposed, true, true, input});
}

TEST(HostGemm, SeveralBlocksAlongEachDimension) {
  for (bool transposed : {false, true})
    for (ElementType type : {F32, BF16}) {
      expectRight({2100, 50, 20, transposed, transposed, true, false, type, type});
      expectRight({9, 2100, 130, transposed, transposed, true, true, type, type});
      expectRight({50, 100, 1300, transposed, transposed, true, false, type, type});
    }
}

TEST(HostGemm, ASymmetricResultIsItsLowerTriangleMirrored) {
  constexpr int64_t n = 203;
  for (auto [type, batch, transposed] : {std::tuple(F32, 1, true), std::tuple(BF16, 2, false)}) {
    Program program;
    schema::GemmT &gemm =
        program.addGemm({n, n, 5, transposed, !transposed, false, false, type, type, batch, 2, -3});
    gemm.symmetric = true;
    // The operands are unrelated, so an element that is computed above the diagonal would show.
    Memory expected = program.memory;
    referenceGemm(expected, gemm);
    for (int64_t element = 0; element < elementCount(*gemm.c); ++element)
      if (int64_t row = element / n % n, column = element % n; row < column)
        set(expected, *gemm.c, element, get(expected, *gemm.c, element + (column - row) * (n - 1)));
    onEveryHost(program, [&](const Memory &found) {
      expectMatch(found, expected, {gemm.c.get()}, type == BF16 ? 0x1p-7 : 2e-6);
    });
  }
}

TEST(HostGemm, RoundsToBf16OnceAndToEven) {
  // 256 + 2003 / 1024 rounds to 258, but stays at 256 if the sum is rounded on the way.
  // 257 and 259 are ties, and go to 256 and 260.
  constexpr int64_t k = 2004;
  Program program;
  const schema::GemmT &gemm =
      program.addGemm({.m = 1, .n = 4, .k = k, .input = BF16, .output = BF16});
  for (int64_t l = 0; l < k; ++l) {
    set(program.memory, *gemm.a, l, 1);
    std::array<float, 4> row = {0x1p-10, l == 1 ? 1.F : 0, l == 1 ? 3.F : 0, NAN};
    for (int64_t j = 0; j < 4; ++j)
      set(program.memory, *gemm.b, l * 4 + j, l == 0 ? 256 : row[j]);
  }
  onEveryHost(
      program,
      [&](const Memory &found) {
        EXPECT_EQ(get(found, *gemm.c, 0), 258);
        EXPECT_EQ(get(found, *gemm.c, 1), 256);
        EXPECT_EQ(get(found, *gemm.c, 2), 260);
        EXPECT_TRUE(std::isnan(get(found, *gemm.c, 3)));
      },
      true);
}

TEST(HostGemm, EveryInstructionSetTakesSubnormalsForZero) {
  Program program;
  const schema::GemmT &gemm = program.addGemm({.m = 1, .n = 1, .k = 1, .input = BF16});
  set(program.memory, *gemm.a, 0, 0x1p-130F);
  set(program.memory, *gemm.b, 0, 0x1p100F);
  onEveryHost(program, [&](const Memory &found) { EXPECT_EQ(get(found, *gemm.c, 0), 0); }, true);
}

} // namespace
} // namespace lfc::test
