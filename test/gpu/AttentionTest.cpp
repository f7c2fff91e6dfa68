#include "test/gpu/Harness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace lfc::test {
namespace {

using Words = std::array<uint32_t, 4>;

Words philox(Words counter, uint32_t key0, uint32_t key1) {
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    uint64_t p = uint64_t{0xD2511F53} * counter[0];
    uint64_t q = uint64_t{0xCD9E8D57} * counter[2];
    counter = {static_cast<uint32_t>(q >> 32) ^ counter[1] ^ key0, static_cast<uint32_t>(q),
               static_cast<uint32_t>(p >> 32) ^ counter[3] ^ key1, static_cast<uint32_t>(p)};
  }
  return counter;
}

TEST(AttentionReference, DrawsPhiloxsPublishedAnswers) {
  EXPECT_EQ(philox({}, 0, 0), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox({~0U, ~0U, ~0U, ~0U}, ~0U, ~0U),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0xa4093822, 0x299f31d0),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

/// Key, step and first row. The row is so late that counters pass 2^32.
constexpr std::array<uint32_t, 8> randomState = {0xa4093822, 0x299f31d0, 7, 3'000'001};

double uniform(uint64_t element) {
  Words words = philox({static_cast<uint32_t>(element / 4),
                        static_cast<uint32_t>(element / 4 >> 32), randomState[2], 0},
                       randomState[0], randomState[1]);
  return (words[element % 4] >> 8) * 0x1p-24;
}

struct AttentionCase {
  const char *name;
  int64_t batch, sequence, heads, kvHeads, size;
  AttentionOptions options;
  Element element = Element::F32;
  int64_t gap = 0;
  Machine machine;
};

using Values = std::vector<double>;

/// Attention and its gradients by the definition, one query at a time.
struct Reference {
  /// Like the kernels, the backward pass reads `storedOut`, which may have been rounded.
  Reference(const AttentionCase &test, const Tensor &q, const Tensor &k, const Tensor &v,
            const Tensor &dOut, const Tensor &storedOut)
      : test(test), q(q.values()), k(k.values()), v(v.values()), dOut(dOut.values()),
        storedOut(storedOut.values()), out(q.size), dq(q.size), dk(k.size), dv(v.size) {
    for (int64_t batch = 0; batch < test.batch; ++batch)
      for (int64_t head = 0; head < test.heads; ++head)
        for (int64_t query = 0; query < test.sequence; ++query)
          attend(batch, head, query);
  }

  double dot(const double *a, const double *b) const {
    double sum = 0;
    for (int64_t column = 0; column < test.size; ++column)
      sum += a[column] * b[column];
    return sum;
  }

  void addScaled(double *sum, double factor, const double *row) const {
    for (int64_t column = 0; column < test.size; ++column)
      sum[column] += factor * row[column];
  }

  void attend(int64_t batch, int64_t head, int64_t i) {
    const auto &[scale, causal, window, dropout] = test.options;
    int64_t row = ((batch * test.sequence + i) * test.heads + head) * test.size;
    auto kvRow = [&](int64_t j) {
      int64_t kvHead = head / (test.heads / test.kvHeads);
      return ((batch * test.sequence + j) * test.kvHeads + kvHead) * test.size;
    };
    Values exponentials(test.sequence);
    double total = 0;
    for (int64_t j = 0; j < test.sequence; ++j)
      if ((!causal || j <= i) && (window == 0 || i - j < window))
        total += exponentials[j] = std::exp(scale * dot(&q[row], &k[kvRow(j)]));
    lse.push_back(std::log(total));

    double delta = dot(&dOut[row], &storedOut[row]);
    int64_t globalRow = ((batch + randomState[3]) * test.heads + head) * test.sequence + i;
    for (int64_t j = 0; j < test.sequence; ++j) {
      double p = exponentials[j] / total;
      double kept = uniform(globalRow * test.sequence + j) < dropout ? 0 : 1.0 / (1 - dropout);
      double dScore = scale * p * (kept * dot(&dOut[row], &v[kvRow(j)]) - delta);
      addScaled(&out[row], p * kept, &v[kvRow(j)]);
      addScaled(&dv[kvRow(j)], p * kept, &dOut[row]);
      addScaled(&dq[row], dScore, &k[kvRow(j)]);
      addScaled(&dk[kvRow(j)], dScore, &q[row]);
    }
  }

  const AttentionCase &test;
  Values q, k, v, dOut, storedOut;
  Values out, lse, dq, dk, dv;
};

class Attention : public testing::TestWithParam<AttentionCase> {};

TEST_P(Attention, MatchesTheDefinition) {
  const auto &[name, batch, sequence, heads, kvHeads, size, options, element, gap, machine] =
      GetParam();
  // Each tensor has strides of its own.
  Tensor q = Tensor::random(element, {batch, sequence, heads, size}, gap, 1);
  Tensor k = Tensor::random(element, {batch, sequence, kvHeads, size}, 2 * gap, 2);
  Tensor v = Tensor::random(element, k.shape, 3 * gap, 3);
  Tensor dOut = Tensor::random(element, q.shape, 4 * gap, 4);
  Tensor out(element, q.shape, 4 * gap);
  Tensor dq(element, q.shape, gap);
  Tensor dk(element, k.shape, 2 * gap);
  Tensor dv(element, k.shape, 3 * gap);
  Tensor lse(Element::F32, {batch, heads, sequence});
  Tensor scratch = lse;
  std::array<uint32_t, 8> random = randomState;

  Kernels kernels(machine);
  kernels.addAttention(q, k, v, out, options);
  std::vector<void *> arguments = {q.data(), k.data(), v.data(), out.data(), lse.data()};
  if (options.dropout != 0)
    arguments.insert(arguments.begin() + 3, random.data());
  kernels.run("attention", arguments);
  arguments.insert(arguments.end(), {dOut.data(), dq.data(), dk.data(), dv.data(), scratch.data()});
  kernels.run("backward", arguments);

  Reference expected(GetParam(), q, k, v, dOut, out);
  // A score's rounding error grows with its size, and so does a gradient.
  double tolerance = 1e-5 * std::max(1.0F, options.scale * options.scale);
  expectClose(out, expected.out, tolerance, "out");
  expectClose(lse, expected.lse, tolerance, "lse");
  expectClose(dq, expected.dq, tolerance, "dq");
  expectClose(dk, expected.dk, tolerance, "dk");
  expectClose(dv, expected.dv, tolerance, "dv");
}

using enum Element;

const AttentionCase cases[] = {
    {"OneToken", 1, 1, 1, 1, 1, {}},
    {"CausalWithDropout", 2, 128, 2, 2, 64, {0.125F, true, 0, 0.1F}},
    {"OddGroupedWithDropout", 2, 75, 6, 2, 23, {0.5F, true, 0, 0.3F}, F32, 3, {.warpWidth = 64}},
    {"NotCausal", 1, 70, 2, 1, 40, {0.3F, false}, Bf16, 1, {.warpWidth = 128}},
    {"WindowEndingOnATilesFirstKey", 1, 200, 1, 1, 16, {0.5F, true, 66}},
    {"NarrowWindowAndScoresThatOverflowExp", 1, 150, 2, 1, 8, {40, true, 5}},
    {"WidestHead", 1, 66, 1, 1, 256, {0.0625F}, Bf16},
    {"UnevenSlices", 1, 20, 2, 1, 150, {0.1F, true, 4096}, F32, 2},
};

INSTANTIATE_TEST_SUITE_P(, Attention, testing::ValuesIn(cases),
                         [](const auto &info) { return info.param.name; });

} // namespace
} // namespace lfc::test
