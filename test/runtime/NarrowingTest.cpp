#include "runtime/weights/Narrowing.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>

namespace lfc::test {
namespace {

using namespace runtime;

TEST(PackedState, FieldsOfOneWordLieApart) {
  uint32_t mean = packedFieldFor("exp_avg")->mask(), square = packedFieldFor("exp_avg_sq")->mask();
  EXPECT_EQ(uint64_t{mean} + square + correctionMask, mean | square | correctionMask);
  EXPECT_EQ(packedFieldFor("momentum_buffer")->mask() & correctionMask, 0);
}

TEST(PackedState, StoredValuesPassThroughF32Unchanged) {
  std::mt19937 random(1); // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 100000; ++trial) {
    auto word = static_cast<uint32_t>(random());
    for (const PackedField &field : packedFields)
      ASSERT_EQ(encodeField(field, decodeField(field, word)), word & field.mask()) << field.name;
    SplitMaster master{static_cast<uint16_t>(word >> 16), word & correctionMask};
    if (!std::isnormal(joinMaster(master)))
      continue;
    SplitMaster again = splitMaster(joinMaster(master));
    ASSERT_EQ(again.weight, master.weight);
    ASSERT_EQ(again.correction, master.correction);
  }
}

TEST(PackedState, ValuesAreRoundedToTheNearest) {
  std::mt19937 random(2); // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<float> exponents(-51, 11);
  for (int trial = 0; trial < 10000; ++trial) {
    float gradient = std::exp2(exponents(random)) * (trial % 2 == 0 ? 1.F : -1.F);
    for (const PackedField &field : packedFields) {
      float value = field.isSigned ? gradient : gradient * gradient;
      ASSERT_NEAR(decodeField(field, encodeField(field, value)), value,
                  std::ldexp(std::abs(value), -field.mantissaBits - 1));
    }
    SplitMaster master = splitMaster(gradient);
    ASSERT_NEAR(joinMaster(master), gradient, 0x1p-16 * std::abs(gradient));
    ASSERT_NEAR(joinMaster({master.weight, 0}), gradient, 0x1p-8 * std::abs(gradient));
  }
}

// Either way, the first moment over the root of the second does not grow.
TEST(PackedState, MomentsOutOfRangeKeepTheUpdateBounded) {
  auto stored = [](const char *name, float value) {
    return decodeField(*packedFieldFor(name), encodeField(*packedFieldFor(name), value));
  };
  EXPECT_EQ(stored("exp_avg", 1e-17F), 0);
  EXPECT_GT(stored("exp_avg_sq", 1e-34F), 1e-34F);
  EXPECT_EQ(stored("exp_avg_sq", 0), 0);
  EXPECT_NEAR(stored("exp_avg", -1e9F) / std::sqrt(stored("exp_avg_sq", 1e18F)), -1, 0.05);
}

} // namespace
} // namespace lfc::test
