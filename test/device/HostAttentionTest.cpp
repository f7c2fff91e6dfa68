#include "test/device/AttentionInBlocks.h"
#include "test/device/EveryHost.h"
#include "test/device/Philox.h"
#include "test/device/Reference.h"

#include <cstring>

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
    {"NarrowValues", 2, 210, 4, 2, 40, true, 0, 0.1F, F32, 0, 19},
    {"Bf16", 2, 130, 4, 2, 32, true, 0, 0, BF16},
    {"Bf16WithEverything", 1, 211, 2, 1, 21, true, 90, 0.2F, BF16, 1},
};
INSTANTIATE_TEST_SUITE_P(, HostAttention, testing::ValuesIn(cases),
                         [](const auto &info) { return info.param.name; });

TEST(HostChunks, HideEarlierChunksWithinAWindow) {
  Program program;
  schema::AttentionGradT &gradient = program.addAttention({"", 2, 333, 2, 1, 16, true, 110});
  gradient.forward->chunk = 130;
  program.artifact.programs[0]->tasks[0]->commands[0]->operation.AsAttention()->chunk = 130;
  expectRight(program, gradient, 3e-6);
}

std::vector<double> valuesOf(const Memory &memory, const schema::ViewT &view) {
  std::vector<double> values(elementCount(view));
  for (size_t element = 0; element < values.size(); ++element)
    values[element] = get(memory, view, element);
  return values;
}

void assign(Memory &memory, const schema::ViewT &view, const std::vector<double> &values) {
  for (size_t element = 0; element < values.size(); ++element)
    set(memory, view, element, values[element]);
}

/// Both passes on a block. The backward one has an out and an lse of its own, for the whole's.
class BlockProgram {
public:
  BlockProgram(const AttentionCase &block, const AttentionCase &whole)
      : gradient(program.addAttention(block)), origin(program.reserve(sizeof(BlockOrigin))),
        forward(*program.artifact.programs[0]->tasks[0]->commands[0]->operation.AsAttention()) {
    for (schema::AttentionT *pass : {&forward, gradient.forward.get()}) {
      pass->origin = std::make_unique<schema::Range>(origin);
      pass->whole_heads = whole.heads;
      pass->whole_length = whole.sequence;
    }
    for (schema::ViewT *view : {gradient.forward->out.get(), gradient.forward->lse.get()})
      view->offset = program.reserve(view->shape[0] * view->strides[0] * sizeof(float)).offset();
  }

  void attend(const BlockOrigin &place, AttentionValues &block) {
    std::memcpy(&program.memory[origin.offset()], place.data(), sizeof place);
    assign(program.memory, *forward.q, block.q);
    assign(program.memory, *forward.k, block.k);
    assign(program.memory, *forward.v, block.v);
    assign(program.memory, *gradient.d_out, block.dOut);
    assign(program.memory, *gradient.forward->out, block.out);
    assign(program.memory, *gradient.forward->lse, block.lse);
    onEveryHost(program, [&](const Memory &found) {
      block = {.out = valuesOf(found, *forward.out),
               .lse = valuesOf(found, *forward.lse),
               .dq = valuesOf(found, *gradient.dq),
               .dk = valuesOf(found, *gradient.dk),
               .dv = valuesOf(found, *gradient.dv)};
      if (forward.causal && place[2] < place[3]) {
        EXPECT_EQ(block.out, std::vector<double>(block.out.size(), 0));
        EXPECT_EQ(block.lse, std::vector<double>(block.lse.size(), -INFINITY));
      }
    });
  }

private:
  Program program;
  schema::AttentionGradT &gradient;
  schema::Range origin;
  schema::AttentionT &forward;
};

class HostAttentionBlocks : public testing::TestWithParam<AttentionCase> {};

// A block is a row, half of the heads and a third of the tokens.
TEST_P(HostAttentionBlocks, AddUpToTheWhole) {
  AttentionCase whole = GetParam(), part = whole;
  part.batch = 1, part.sequence /= 3, part.heads /= 2, part.kvHeads /= 2;
  Program program;
  const schema::AttentionGradT &gradient = program.addAttention(whole);
  const schema::AttentionT &forward = *gradient.forward;
  Memory expected = program.memory;
  referenceAttention(expected, gradient);

  auto extentOf = [](const AttentionCase &shape) {
    return AttentionExtent{shape.batch, shape.sequence, shape.heads, shape.kvHeads, shape.size};
  };
  AttentionValues given{valuesOf(expected, *forward.q),   valuesOf(expected, *forward.k),
                        valuesOf(expected, *forward.v),   valuesOf(expected, *gradient.d_out),
                        valuesOf(expected, *forward.out), valuesOf(expected, *forward.lse)};
  BlockProgram block(part, whole);
  AttentionValues found = AttentionInBlocks(extentOf(whole), extentOf(part), given,
                                            std::bind_front(&BlockProgram::attend, &block))
                              .result;
  assign(program.memory, *forward.out, found.out);
  assign(program.memory, *forward.lse, found.lse);
  assign(program.memory, *gradient.dq, found.dq);
  assign(program.memory, *gradient.dk, found.dk);
  assign(program.memory, *gradient.dv, found.dv);
  expectMatch(program.memory, expected,
              {forward.out.get(), forward.lse.get(), gradient.dq.get(), gradient.dk.get(),
               gradient.dv.get()},
              3e-6);
}

const AttentionCase blockCases[] = {
    {"CausalWithDropout", 2, 156, 4, 2, 8, true, 0, 0.2F, F32, 5},
    {"WindowAndDropoutOffTheGrid", 1, 609, 2, 2, 4, true, 70, 0.3F},
    {"WindowWiderThanABlock", 1, 198, 2, 2, 4, true, 100},
    {"Unmasked", 1, 303, 2, 2, 5, false, 0, 0.1F},
};
INSTANTIATE_TEST_SUITE_P(, HostAttentionBlocks, testing::ValuesIn(blockCases),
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
