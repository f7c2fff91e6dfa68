// The plain kernels.

#include "test/device/AttentionInBlocks.h"
#include "test/device/Philox.h"
#include "test/gpu/AttentionReference.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

namespace lfc::test {
namespace {

using enum Element;

TEST(AttentionReference, DrawsPhiloxsPublishedAnswers) {
  using Words = std::array<uint32_t, 4>;
  EXPECT_EQ(philox({}, {0, 0}), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox({~0U, ~0U, ~0U, ~0U}, {~0U, ~0U}),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, {0xa4093822, 0x299f31d0}),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

struct AttentionCase {
  const char *name;
  AttentionSetup setup;
  Machine machine;
};

class Attention : public testing::TestWithParam<AttentionCase> {};

TEST_P(Attention, MatchesTheDefinition) {
  AttentionSetup setup = GetParam().setup;
  setup.isAligned = false;
  expectAttention(setup, GetParam().machine, {});
}

// clang-format off
const AttentionCase cases[] = {
    {"OneToken", {.size = 1, .element = F32}},
    {"CausalWithDropout", {.batch = 2, .queries = 128, .heads = 2, .kvHeads = 2, .size = 64, .element = F32, .scale = 0.125F, .dropout = 0.1F}},
    {"OddGroupedWithDropout", {.batch = 2, .queries = 75, .heads = 6, .kvHeads = 2, .size = 23, .element = F32, .padding = 3, .scale = 0.5F, .dropout = 0.3F}, {.warpWidth = 64}},
    {"NotCausal", {.queries = 70, .heads = 2, .size = 40, .padding = 1, .scale = 0.3F, .causal = false}, {.warpWidth = 128}},
    {"WindowEndingOnATilesFirstKey", {.queries = 200, .element = F32, .scale = 0.5F, .window = 66}},
    {"NarrowWindowAndScoresThatOverflowExp", {.queries = 150, .heads = 2, .size = 8, .element = F32, .scale = 40, .window = 5}},
    {"WidestHead", {.queries = 66, .size = 256, .scale = 0.0625F}},
    {"UnevenSlices", {.queries = 20, .heads = 2, .size = 150, .element = F32, .padding = 2, .scale = 0.1F, .window = 4096}},
    {"ValuesInOneSliceOfTwo", {.queries = 70, .heads = 2, .size = 160, .valueSize = 80, .element = F32, .scale = 0.1F}},
    {"PackedWithDropout", {.batch = 2, .queries = 270, .heads = 2, .size = 8, .element = F32, .scale = 0.5F, .dropout = 0.2F, .spanWords = 5}, {.warpWidth = 128}},
    {"PackedNotCausal", {.batch = 2, .queries = 210, .size = 8, .element = F32, .scale = 0.5F, .causal = false, .spanWords = 2}},
    {"SharedPromptsWithEverything", {.batch = 3, .queries = 400, .heads = 3, .size = 4, .element = F32, .window = 70, .chunk = 90, .softcap = 1.5F, .alibi = true, .spanWords = 5}},
    {"ChunksOfAKvCache", {.batch = 3, .queries = 5, .heads = 2, .size = 4, .cache = 200, .element = F32, .chunk = 70, .wholeHeads = 2, .wholeLength = 200}},
};
// clang-format on

INSTANTIATE_TEST_SUITE_P(, Attention, testing::ValuesIn(cases),
                         [](const auto &info) { return info.param.name; });

void assign(Tensor &tensor, const std::vector<double> &values) {
  for (int64_t index = 0; index < tensor.size; ++index)
    tensor.set(index, values[index]);
}

class AttentionBlocks : public testing::TestWithParam<AttentionCase> {};

// A block is a sequence, half of the heads and a third of the tokens.
TEST_P(AttentionBlocks, AddUpToTheWhole) {
  const AttentionSetup &setup = GetParam().setup;
  AttentionExtent whole{setup.batch, setup.queries, setup.heads, setup.kvHeads, setup.size};
  AttentionExtent part{1, setup.queries / 3, setup.heads / 2, setup.kvHeads / 2, setup.size};
  AttentionData all(setup, 0);
  assign(all.out, AttentionReference(all, AttentionRules::of(setup)).out.values);
  AttentionReference expected(all, AttentionRules::of(setup));

  AttentionSetup ofBlock = setup;
  std::tie(ofBlock.batch, ofBlock.queries, ofBlock.heads, ofBlock.kvHeads) =
      std::tuple(1, part.sequence, part.heads, part.kvHeads);
  std::tie(ofBlock.wholeHeads, ofBlock.wholeLength) = std::pair(whole.heads, whole.sequence);
  Kernels kernels;
  AddedAttention added = addAttentionKernels(kernels, ofBlock);

  auto attend = [&](BlockOrigin origin, AttentionValues &block) {
    AttentionData data(ofBlock, 0);
    data.origin.assign(origin.begin(), origin.end());
    std::copy_n(all.spans.begin() + origin[0] * std::ssize(data.spans), data.spans.size(),
                data.spans.begin());
    for (auto [tensor, values] : {std::pair(&data.q, &block.q),
                                  {&data.k, &block.k},
                                  {&data.v, &block.v},
                                  {&data.dOut, &block.dOut}})
      assign(*tensor, *values);
    data.runForward(kernels, added);
    std::vector<double> out = data.out.values(), lse = data.lse.values();
    assign(data.out, block.out);
    assign(data.lse, block.lse);
    data.runBackward(kernels, added);
    block = {.out = out,
             .lse = lse,
             .dq = data.dq.values(),
             .dk = data.dk.values(),
             .dv = data.dv.values()};
    if (setup.causal && origin[2] < origin[3]) {
      EXPECT_EQ(out, std::vector<double>(out.size(), 0));
      EXPECT_EQ(lse, std::vector<double>(lse.size(), -INFINITY));
    }
  };
  AttentionValues given{all.q.values(),    all.k.values(),      all.v.values(),
                        all.dOut.values(), expected.out.values, expected.lse.values};
  AttentionValues found = AttentionInBlocks(whole, part, given, attend).result;
  auto expectEqual = [](Tensor &tensor, const std::vector<double> &values,
                        const AttentionReference::Result &wanted, const char *name) {
    assign(tensor, values);
    expectClose(tensor, wanted.values, 1e-5, name);
  };
  expectEqual(all.out, found.out, expected.out, "out");
  expectEqual(all.lse, found.lse, expected.lse, "lse");
  expectEqual(all.dq, found.dq, expected.dq, "dq");
  expectEqual(all.dk, found.dk, expected.dk, "dk");
  expectEqual(all.dv, found.dv, expected.dv, "dv");
}

// clang-format off
const AttentionCase blockCases[] = {
    {"CausalWithDropout", {.batch = 2, .queries = 204, .heads = 4, .kvHeads = 2, .size = 8, .element = F32, .scale = 0.5F, .dropout = 0.2F}},
    {"WindowAndDropoutOffTheGrid", {.queries = 393, .heads = 2, .kvHeads = 2, .size = 4, .element = F32, .scale = 0.5F, .window = 70, .dropout = 0.3F}},
    {"WindowAndChunksWiderThanABlock", {.queries = 198, .heads = 2, .kvHeads = 2, .size = 4, .element = F32, .scale = 0.5F, .window = 100, .chunk = 150}},
    {"NotCausal", {.queries = 21, .heads = 2, .kvHeads = 2, .size = 5, .element = F32, .scale = 0.5F, .causal = false, .dropout = 0.1F}},
    {"SharedPromptsWithAWindow", {.batch = 2, .queries = 240, .heads = 2, .kvHeads = 2, .size = 4, .element = F32, .scale = 0.5F, .window = 90, .spanWords = 5}},
};
// clang-format on

INSTANTIATE_TEST_SUITE_P(, AttentionBlocks, testing::ValuesIn(blockCases),
                         [](const auto &info) { return info.param.name; });

} // namespace
} // namespace lfc::test
