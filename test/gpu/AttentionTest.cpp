#include "test/device/AttentionInBlocks.h"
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

/// Key, step and first sequence. The sequence is so late that counters pass 2^32.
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
  int64_t valueSize = size;
};

/// Where the sample of a packed sequence's token begins and ends. Some are one token, some end with
/// a tile, and some span several.
std::array<int32_t, 2> sampleOf(int64_t row, int64_t token, int64_t length) {
  int32_t begin = 0;
  for (int32_t end : row % 2 ? std::vector{1, 64, 200} : std::vector{30, 31, 129, 140}) {
    if (token < end)
      return {begin, std::min<int32_t>(end, length)};
    begin = end;
  }
  return {begin, static_cast<int32_t>(length)};
}

std::vector<std::array<int32_t, 2>> spansOf(int64_t rows, int64_t length) {
  std::vector<std::array<int32_t, 2>> spans;
  spans.reserve(rows * length);
  for (int64_t token = 0; token < rows * length; ++token)
    spans.push_back(sampleOf(token / length, token % length, length));
  return spans;
}

using Values = std::vector<double>;

/// Attention and its gradients by the definition, one query at a time.
struct Reference {
  /// Like the kernels, the backward pass reads `storedOut`, which may have been rounded.
  Reference(const AttentionCase &test, const Tensor &q, const Tensor &k, const Tensor &v,
            const Tensor &dOut, const Tensor &storedOut)
      : test(test), q(q.values()), k(k.values()), v(v.values()), dOut(dOut.values()),
        storedOut(storedOut.values()), out(dOut.size), dq(q.size), dk(k.size), dv(v.size) {
    for (int64_t batch = 0; batch < test.batch; ++batch)
      for (int64_t head = 0; head < test.heads; ++head)
        for (int64_t query = 0; query < test.sequence; ++query)
          attend(batch, head, query);
  }

  static double dot(const double *a, const double *b, int64_t size) {
    double sum = 0;
    for (int64_t column = 0; column < size; ++column)
      sum += a[column] * b[column];
    return sum;
  }

  static void addScaled(double *sum, double factor, const double *row, int64_t size) {
    for (int64_t column = 0; column < size; ++column)
      sum[column] += factor * row[column];
  }

  void attend(int64_t batch, int64_t head, int64_t i) {
    const auto &[scale, causal, window, dropout, wholeHeads, wholeLength, packed] = test.options;
    int64_t row = ((batch * test.sequence + i) * test.heads + head) * test.size;
    auto kvRow = [&](int64_t j) {
      int64_t kvHead = head / (test.heads / test.kvHeads);
      return ((batch * test.sequence + j) * test.kvHeads + kvHead) * test.size;
    };
    Values exponentials(test.sequence);
    double total = 0;
    for (int64_t j = 0; j < test.sequence; ++j)
      if ((!causal || j <= i) && (window == 0 || i - j < window) &&
          (!packed || sampleOf(batch, i, test.sequence) == sampleOf(batch, j, test.sequence)))
        total += exponentials[j] = std::exp(scale * dot(&q[row], &k[kvRow(j)], test.size));
    lse.push_back(std::log(total));

    int64_t width = test.valueSize, outRow = row / test.size * width;
    double delta = dot(&dOut[outRow], &storedOut[outRow], width);
    int64_t globalRow = ((batch + randomState[3]) * test.heads + head) * test.sequence + i;
    for (int64_t j = 0; j < test.sequence; ++j) {
      double p = exponentials[j] / total;
      double kept = uniform(globalRow * test.sequence + j) < dropout ? 0 : 1.0 / (1 - dropout);
      int64_t vRow = kvRow(j) / test.size * width;
      double dScore = scale * p * (kept * dot(&dOut[outRow], &v[vRow], width) - delta);
      addScaled(&out[outRow], p * kept, &v[vRow], width);
      addScaled(&dv[vRow], p * kept, &dOut[outRow], width);
      addScaled(&dq[row], dScore, &k[kvRow(j)], test.size);
      addScaled(&dk[kvRow(j)], dScore, &q[row], test.size);
    }
  }

  const AttentionCase &test;
  Values q, k, v, dOut, storedOut;
  Values out, lse, dq, dk, dv;
};

class Attention : public testing::TestWithParam<AttentionCase> {};

TEST_P(Attention, MatchesTheDefinition) {
  const auto &[name, batch, sequence, heads, kvHeads, size, options, element, gap, machine,
               valueSize] = GetParam();
  // Each tensor has strides of its own.
  Tensor q = Tensor::random(element, {batch, sequence, heads, size}, gap, 1);
  Tensor k = Tensor::random(element, {batch, sequence, kvHeads, size}, 2 * gap, 2);
  Tensor v = Tensor::random(element, {batch, sequence, kvHeads, valueSize}, 3 * gap, 3);
  Tensor dOut = Tensor::random(element, {batch, sequence, heads, valueSize}, 4 * gap, 4);
  Tensor out(element, dOut.shape, 4 * gap);
  Tensor dq(element, q.shape, gap);
  Tensor dk(element, k.shape, 2 * gap);
  Tensor dv(element, v.shape, 3 * gap);
  Tensor lse(Element::F32, {batch, heads, sequence});
  Tensor scratch = lse;
  std::array<uint32_t, 8> random = randomState;

  Kernels kernels(machine);
  kernels.addAttention(q, k, v, out, options);
  std::vector<void *> arguments = {q.data(), k.data(), v.data(), out.data(), lse.data()};
  auto spans = spansOf(batch, sequence);
  if (options.packed)
    arguments.insert(arguments.begin() + 3, spans.data());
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
    {"ValuesInOneSliceOfTwo", 1, 70, 2, 1, 160, {0.1F}, F32, 0, {}, 80},
    {"PackedWithDropout",
     2,
     270,
     2,
     1,
     8,
     {0.5F, true, 0, 0.2F, 0, 0, true},
     F32,
     0,
     {.warpWidth = 128}},
    {"PackedNotCausal", 2, 210, 1, 1, 8, {0.5F, false, 0, 0, 0, 0, true}},
};

INSTANTIATE_TEST_SUITE_P(, Attention, testing::ValuesIn(cases),
                         [](const auto &info) { return info.param.name; });

Tensor tensorOf(const std::vector<int64_t> &shape, const Values &values) {
  Tensor tensor(F32, shape);
  for (int64_t index = 0; index < tensor.size; ++index)
    tensor.set(index, values[index]);
  return tensor;
}

// A tile that was merely masked would still multiply its zeros by the other sample's NaNs.
TEST(PackedAttention, SkipsTheTilesOfOtherSamples) {
  constexpr int64_t tile = 64, size = 4;
  Tensor q = Tensor::random(F32, {1, 3 * tile, 1, size}, 0, 1), poisoned = q;
  std::vector<std::array<int32_t, 2>> spans;
  for (int32_t token = 0; token < 3 * tile; ++token) {
    spans.push_back({token / 64 * 64, token / 64 * 64 + 64});
    if (token / tile != 1)
      poisoned.set(token * size, NAN);
  }
  Tensor out = q, dq = q, dk = q, dv = q, lse(F32, {1, 1, 3 * tile}), scratch = lse;
  Kernels kernels;
  kernels.addAttention(q, q, q, q, {.causal = false, .packed = true});
  std::vector<void *> arguments = {q.data(),     q.data(),   poisoned.data(),
                                   spans.data(), out.data(), lse.data()};
  kernels.run("attention", arguments);
  arguments.insert(arguments.end(),
                   {poisoned.data(), dq.data(), dk.data(), dv.data(), scratch.data()});
  kernels.run("backward", arguments);
  for (const Tensor *result : {&out, &dq, &dk, &dv}) {
    Values values = result->values();
    EXPECT_TRUE(std::isnan(values.front()));
    EXPECT_TRUE(std::none_of(&values[tile * size], &values[2 * tile * size],
                             [](double x) { return std::isnan(x); }));
  }
}

class AttentionBlocks : public testing::TestWithParam<AttentionCase> {};

// A block is a sequence, half of the heads and a third of the tokens.
TEST_P(AttentionBlocks, AddUpToTheWhole) {
  const AttentionCase &test = GetParam();
  AttentionExtent whole{test.batch, test.sequence, test.heads, test.kvHeads, test.size};
  AttentionExtent part{1, test.sequence / 3, test.heads / 2, test.kvHeads / 2, test.size};
  auto draw = [&](int64_t heads, unsigned seed) {
    return Tensor::random(F32, {whole.batch, whole.sequence, heads, whole.size}, 0, seed);
  };
  Tensor q = draw(whole.heads, 1), k = draw(whole.kvHeads, 2), v = draw(whole.kvHeads, 3);
  Tensor dOut = draw(whole.heads, 4);
  Reference expected(test, q, k, v, dOut, tensorOf(q.shape, Reference(test, q, k, v, dOut, q).out));

  Tensor queries(F32, {1, part.sequence, part.heads, part.size});
  Tensor keys(F32, {1, part.sequence, part.kvHeads, part.size});
  Tensor sums(F32, {1, part.heads, part.sequence});
  AttentionOptions options = test.options;
  options.wholeHeads = whole.heads;
  options.wholeLength = whole.sequence;
  Kernels kernels(test.machine);
  kernels.addAttention(queries, keys, keys, queries, options);

  auto spans = spansOf(whole.batch, whole.sequence);
  auto attend = [&](BlockOrigin origin, AttentionValues &block) {
    Tensor q = tensorOf(queries.shape, block.q), dOut = tensorOf(queries.shape, block.dOut);
    Tensor k = tensorOf(keys.shape, block.k), v = tensorOf(keys.shape, block.v);
    Tensor wholeOut = tensorOf(queries.shape, block.out),
           wholeLse = tensorOf(sums.shape, block.lse);
    Tensor out = queries, lse = sums, dq = queries, dk = keys, dv = keys, scratch = sums;
    std::array<uint32_t, 8> random = randomState;
    auto run = [&](const char *kernel, const std::vector<void *> &last) {
      std::vector<void *> arguments = {q.data(), k.data(), v.data(), origin.data()};
      if (options.packed)
        arguments.push_back(&spans[origin[0] * whole.sequence]);
      if (options.dropout != 0)
        arguments.insert(arguments.begin() + 3, random.data());
      arguments.insert(arguments.end(), last.begin(), last.end());
      kernels.run(kernel, arguments);
    };
    run("attention", {out.data(), lse.data()});
    run("backward", {wholeOut.data(), wholeLse.data(), dOut.data(), dq.data(), dk.data(), dv.data(),
                     scratch.data()});
    block = {.out = out.values(),
             .lse = lse.values(),
             .dq = dq.values(),
             .dk = dk.values(),
             .dv = dv.values()};
    if (options.causal && origin[2] < origin[3]) {
      EXPECT_EQ(block.out, Values(out.size, 0));
      EXPECT_EQ(block.lse, Values(lse.size, -INFINITY));
    }
  };
  AttentionValues given{expected.q,    expected.k,   expected.v,
                        expected.dOut, expected.out, expected.lse};
  AttentionValues found = AttentionInBlocks(whole, part, given, attend).result;
  expectClose(tensorOf(q.shape, found.out), expected.out, 1e-5, "out");
  expectClose(tensorOf({std::ssize(found.lse)}, found.lse), expected.lse, 1e-5, "lse");
  expectClose(tensorOf(q.shape, found.dq), expected.dq, 1e-5, "dq");
  expectClose(tensorOf(k.shape, found.dk), expected.dk, 1e-5, "dk");
  expectClose(tensorOf(k.shape, found.dv), expected.dv, 1e-5, "dv");
}

const AttentionCase blockCases[] = {
    {"CausalWithDropout", 2, 204, 4, 2, 8, {0.5F, true, 0, 0.2F}},
    {"WindowAndDropoutOffTheGrid", 1, 393, 2, 2, 4, {0.5F, true, 70, 0.3F}},
    {"WindowWiderThanABlock", 1, 198, 2, 2, 4, {0.5F, true, 100}},
    {"NotCausal", 1, 21, 2, 2, 5, {0.5F, false, 0, 0.1F}},
    {"PackedWithAWindow", 2, 240, 2, 2, 4, {0.5F, true, 90, 0, 0, 0, true}},
};

INSTANTIATE_TEST_SUITE_P(, AttentionBlocks, testing::ValuesIn(blockCases),
                         [](const auto &info) { return info.param.name; });

} // namespace
} // namespace lfc::test
