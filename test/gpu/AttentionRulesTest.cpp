// What both generators make of masks and score functions.

#include "test/gpu/AttentionReference.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

namespace lfc::test {
namespace {

class AttentionGenerator : public testing::TestWithParam<bool> {
protected:
  const Machine machine{.target = "cuda:sm_80"};
  const AttentionChoice choice{.isTiled = GetParam()};
};

// No setting names either function. A query sees a sample's first four tokens, its own next two,
// and a window whose width goes up and down.
TEST_P(AttentionGenerator, TakesAnyMaskAndScoreFunction) {
  AttentionSetup setup{.queries = 330, .heads = 2, .scale = 0.5F, .spanWords = 2};
  setup.maskFunction = R"(
    !i = tensor<i32>
    func.func @mask(%query: !i, %length: !i) -> (!i, !i, !i, !i) {
      %0 = arith.constant dense<0> : !i
      %3 = arith.constant dense<3> : !i
      %4 = arith.constant dense<4> : !i
      %20 = arith.constant dense<20> : !i
      %end = arith.addi %query, %3 : !i
      %phase = arith.remui %query, %3 : !i
      %width = arith.muli %phase, %20 : !i
      %near = arith.subi %query, %width : !i
      return %0, %end, %4, %near : !i, !i, !i, !i
    })";
  setup.scoreFunction = R"(
    !i = tensor<i32>
    !f = tensor<f32>
    func.func @score(%score: !f, %head: !i, %query: !i, %key: !i) -> !f {
      %one = arith.constant dense<1.0> : !f
      %square = math.fma %score, %score, %one : !f
      %damping = math.rsqrt %square : !f
      %steps = arith.addi %head, %key : !i
      %far = arith.sitofp %steps : !i to !f
      %further = arith.addf %far, %one : !f
      %gain = math.log %further : !f
      %damped = arith.mulf %score, %damping : !f
      %result = arith.mulf %damped, %gain : !f
      return %result : !f
    })";
  AttentionRules rules{[](int64_t query, int64_t key) {
                         return key <= query + 2 && (key < 4 || key >= query - query % 3 * 20);
                       },
                       [](double score, int64_t head, int64_t /*query*/, int64_t key) {
                         return score / std::hypot(score, 1) * std::log(head + key + 1);
                       }};
  expectAttention(setup, machine, choice, 1, rules);
}

// A tile that was merely masked would still multiply its zeros by the NaNs.
TEST_P(AttentionGenerator, SkipsOtherSamplesAndTheFirstReply) {
  constexpr int32_t tile = 128;
  AttentionSetup setup{.queries = 5L * tile, .spanWords = 5};
  AttentionData data(setup, 0);
  // Another sample; a prompt and its two replies; and another sample.
  const std::array<std::array<int32_t, 5>, 5> spans = {
      {{0, 1}, {1, 4}, {1, 4}, {1, 4, 0, 2, 3}, {4, 5}}};
  data.spans.clear();
  for (int64_t token = 0; token < setup.queries; ++token) {
    for (int32_t word : spans[token / tile])
      data.spans.push_back(word * tile);
    if (token / tile % 2 == 0)
      data.v.set(token * setup.size, NAN);
  }
  Kernels kernels(machine);
  AddedAttention added = addAttentionKernels(kernels, setup, choice);
  data.runForward(kernels, added);
  data.runBackward(kernels, added);
  for (const Tensor *result : {&data.out, &data.dq, &data.dk}) {
    std::vector<double> values = result->values();
    auto hasNan = [&](int64_t part) {
      auto first = values.begin() + part * tile * setup.size;
      return std::any_of(first, first + tile * setup.size, [](double x) { return std::isnan(x); });
    };
    EXPECT_TRUE(hasNan(0) && hasNan(2) && hasNan(4));
    EXPECT_FALSE(hasNan(3));
  }
}

INSTANTIATE_TEST_SUITE_P(, AttentionGenerator, testing::Bool(),
                         [](const auto &info) { return info.param ? "Tiled" : "Plain"; });

} // namespace
} // namespace lfc::test
