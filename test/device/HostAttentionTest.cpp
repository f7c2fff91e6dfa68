#include "test/device/EveryHost.h"
#include "test/device/Philox.h"
#include "test/device/Reference.h"

namespace lfc::test {
namespace {

using enum ElementType;

void expectRight(Program &program, const schema::AttentionGradT &gradient, double tolerance) {
  Memory expected = program.memory;
  referenceAttention(expected, gradient);
  onEveryHost(program, [&](const Memory &found) {
    expectMatch(found, expected,
                {gradient.forward->out.get(), gradient.forward->lse.get(), gradient.dq.get(),
                 gradient.dk.get(), gradient.dv.get()},
                tolerance);
  });
}

class HostAttention : public testing::TestWithParam<AttentionCase> {};

TEST_P(HostAttention, MatchesTheReference) {
  Program program;
  expectRight(program, program.addAttention(GetParam()), GetParam().type == BF16 ? 0x1p-7 : 3e-6);
}

const AttentionCase cases[] = {
    {"OneToken", 1, 1, 1, 1, 1},
    {"Causal", 2, 256, 2, 2, 64},
    {"Unmasked", 1, 205, 2, 2, 24, false},
    {"Grouped", 2, 101, 6, 2, 20},
    {"OneKvHead", 1, 400, 3, 1, 8},
    {"WideOddHeads", 1, 50, 2, 1, 131},
    {"Window", 1, 333, 2, 1, 16, true, 70},
    {"WindowOfOne", 1, 120, 1, 1, 16, true, 1},
    {"WindowBeyondSequence", 1, 60, 1, 1, 16, true, ~uint64_t{0}},
    {"Dropout", 2, 128, 2, 2, 16, true, 0, 0.1F},
    {"DropoutOffTheCounterGrid", 2, 203, 4, 2, 7, true, 101, 0.5F, F32, 3},
    {"DropoutPast32BitCounters", 1, 99, 2, 2, 8, false, 0, 0.25F, F32, 4'000'000'000},
    {"Bf16", 2, 130, 4, 2, 32, true, 0, 0, BF16},
    {"Bf16WithEverything", 1, 211, 2, 1, 21, true, 90, 0.2F, BF16, 1},
};
INSTANTIATE_TEST_SUITE_P(, HostAttention, testing::ValuesIn(cases),
                         [](const auto &info) { return info.param.name; });

TEST(HostSoftmax, ScoresBeyondTheRangeOfExp) {
  Program program;
  const schema::AttentionGradT &gradient = program.addAttention({"", 1, 200, 1, 1, 4});
  const schema::ViewT &q = *gradient.forward->q;
  for (int64_t element = 0; element < elementCount(q); ++element)
    set(program.memory, q, element, 32 * get(program.memory, q, element));
  // Scores reach 200, where an f32 resolves 1.5e-5.
  expectRight(program, gradient, 5e-5);
}

TEST(HostSoftmax, NotANumberReachesTheOutput) {
  Program program;
  const schema::AttentionGradT &gradient = program.addAttention({"", 1, 20, 1, 1, 1});
  set(program.memory, *gradient.forward->k, 10, NAN);
  onEveryHost(program, [&](const Memory &found) {
    for (int64_t query = 0; query < 20; ++query)
      EXPECT_EQ(std::isnan(get(found, *gradient.forward->out, query)), query >= 10);
  });
}

TEST(ReferencePhilox, GivesRandom123sKnownAnswers) {
  using Words = std::array<uint32_t, 4>;
  EXPECT_EQ(philox({}, {}), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, {0xa4093822, 0x299f31d0}),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

} // namespace
} // namespace lfc::test
