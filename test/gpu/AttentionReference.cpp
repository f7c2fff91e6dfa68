#include "test/gpu/AttentionReference.h"

#include "test/device/Philox.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

namespace lfc::test {
namespace {

/// Some samples are one token, some end with a tile, and some span several. None crosses the
/// extent.
std::vector<int32_t> drawSpans(const AttentionSetup &setup, std::mt19937 &generator) {
  auto length = static_cast<int32_t>(setup.length());
  auto below = [&](int32_t bound) { return static_cast<int32_t>(generator() % bound); };
  std::vector<int32_t> spans;
  for (int64_t sequence = 0; sequence < setup.batch; ++sequence)
    for (int32_t begin = 0, end = 0; begin < length; begin = end) {
      std::array ends = {begin + 1, begin / 64 * 64 + 64, begin + 1 + below(40),
                         begin + 100 + below(200), begin + 1 + below(length)};
      end = std::min<int64_t>(ends[below(5)], begin < setup.extent ? setup.extent : length);
      // A prompt, and up to three replies, each of which sees none of those before it.
      int32_t prompt = begin + 1 + below(end - begin) / 2;
      std::array replies = {prompt + below(end - prompt + 1), prompt + below(end - prompt + 1)};
      std::ranges::sort(replies);
      int32_t firstNumber = below(1000) * length + below(length - (end - begin) + 1);
      for (int32_t token = begin; token < end; ++token) {
        int32_t reply = token >= replies[1] ? replies[1] : token >= replies[0] ? replies[0] : 0;
        bool hasGap = setup.hasGaps() && reply > 0;
        std::array words = {begin, end, firstNumber + token - begin, hasGap ? prompt : 0,
                            hasGap ? reply : 0};
        spans.insert(spans.end(), words.begin(), words.begin() + setup.spanWords);
      }
    }
  return spans;
}

std::vector<int32_t> drawOrigin(const AttentionSetup &setup, std::mt19937 &generator) {
  auto upTo = [&](int64_t most) { return static_cast<int32_t>(generator() % (most + 1)); };
  int32_t head = upTo(setup.wholeHeads - setup.heads);
  int64_t spare = setup.wholeLength - setup.queries;
  if (setup.cache == 0) {
    int32_t query = upTo(spare);
    return {upTo(3), head, query, upTo(std::min(spare, query + setup.queries / 2))};
  }
  std::vector<int32_t> origin;
  for (int64_t sequence = 0; sequence < setup.batch; ++sequence)
    origin.insert(
        origin.end(),
        {0, head,
         sequence == 0 ? upTo(spare / 8) + static_cast<int32_t>(spare - spare / 8) : upTo(spare),
         0});
  return origin;
}

Tensor headsOf(const AttentionSetup &setup, int64_t rows, int64_t heads, int64_t size,
               std::optional<unsigned> seed = std::nullopt) {
  std::vector<int64_t> shape = {setup.batch, rows, heads, size};
  Tensor tensor = seed ? Tensor::random(setup.element, shape, setup.padding, *seed)
                       : Tensor(setup.element, shape, setup.padding);
  return setup.isAligned ? tensor.aligned() : tensor;
}

void poisonFrom(Tensor &tensor, int64_t sequence, int64_t row) {
  int64_t rows = tensor.shape[1], width = tensor.shape[2] * tensor.shape[3];
  for (int64_t index = row * width; index < rows * width; ++index)
    tensor.set(sequence * rows * width + index, NAN);
}

double dot(const double *a, const double *b, int64_t size) {
  double sum = 0;
  for (int64_t column = 0; column < size; ++column)
    sum += a[column] * b[column];
  return sum;
}

class Definition {
public:
  Definition(const AttentionData &data, const AttentionRules &rules, AttentionReference &results)
      : data(data), setup(data.setup), rules(rules), results(results), q(data.q.values()),
        k(data.k.values()), v(data.v.values()), dOut(data.dOut.values()),
        storedOut(data.out.values()) {}

  void attend(int64_t sequence, int64_t head, int64_t query) {
    struct Score {
      int64_t kvRow;
      double value, slope, kept;
    };
    auto place = [&](int64_t word) -> int64_t {
      return data.origin.empty() ? 0 : data.origin[(setup.cache > 0 ? 4 * sequence : 0) + word];
    };
    int64_t length = setup.length(), token = query + place(2), wholeHead = head + place(1);
    std::array<int64_t, 5> span = {0, length,
                                   (data.random[3] + place(0) + sequence) * length + token};
    if (!data.spans.empty())
      std::copy_n(&data.spans[(sequence * length + token) * setup.spanWords], setup.spanWords,
                  span.begin());
    auto [begin, end, number, gapBegin, gapEnd] = span;
    std::vector<int64_t> sample;
    for (int64_t other = begin; other < end; ++other)
      if (other < gapBegin || other >= gapEnd)
        sample.push_back(other);
    int64_t position = std::ranges::find(sample, token) - sample.begin();

    int64_t row = (sequence * setup.queries + query) * setup.heads + head;
    int64_t size = setup.size, valueSize = setup.valueSize;
    int64_t numberedHead = number / length * std::max(setup.wholeHeads, setup.heads) + wholeHead;
    std::vector<Score> scores;
    double highest = -1e300, total = 0;
    for (int64_t other = 0; other < std::ssize(sample); ++other) {
      int64_t key = sample[other] - place(3);
      if (key < 0 || key >= rowsOf(setup.keys()) || !rules.sees(position, other))
        continue;
      int64_t kvRow =
          (sequence * setup.keys() + key) * setup.kvHeads + head / (setup.heads / setup.kvHeads);
      double score = setup.scale * dot(&q[row * size], &k[kvRow * size], size);
      auto at = [&](double step) { return rules.score(score + step, wholeHead, position, other); };
      uint64_t element = (numberedHead * length + number % length) * length + number % length +
                         sample[other] - token;
      bool drops = setup.dropout > 0 && uniform(data.random[0] | uint64_t{data.random[1]} << 32,
                                                data.random[2], element) < setup.dropout;
      scores.push_back(
          {kvRow, at(0), (at(1e-4) - at(-1e-4)) / 2e-4, drops ? 0 : 1.0 / (1 - setup.dropout)});
      highest = std::max(highest, scores.back().value);
    }
    for (const Score &score : scores)
      total += std::exp(score.value - highest);
    results.lse.values[(sequence * setup.heads + head) * setup.queries + query] =
        highest + std::log(total);

    auto add = [](AttentionReference::Result &sum, int64_t first, double factor,
                  const double *terms, int64_t count) {
      for (int64_t column = 0; column < count; ++column) {
        sum.values[first + column] += factor * terms[column];
        sum.magnitudes[first + column] += std::abs(factor * terms[column]);
      }
    };
    const double *slope = &dOut[row * valueSize];
    double delta = dot(slope, &storedOut[row * valueSize], valueSize);
    for (const Score &score : scores) {
      double p = std::exp(score.value - highest) / total;
      const double *value = &v[score.kvRow * valueSize];
      double dScore =
          setup.scale * score.slope * p * (score.kept * dot(slope, value, valueSize) - delta);
      add(results.out, row * valueSize, p * score.kept, value, valueSize);
      add(results.dv, score.kvRow * valueSize, p * score.kept, slope, valueSize);
      add(results.dq, row * size, dScore, &k[score.kvRow * size], size);
      add(results.dk, score.kvRow * size, dScore, &q[row * size], size);
    }
  }

  int64_t rowsOf(int64_t all) const { return setup.extent > 0 ? setup.extent : all; }

private:
  const AttentionData &data;
  const AttentionSetup &setup;
  const AttentionRules &rules;
  AttentionReference &results;
  std::vector<double> q, k, v, dOut, storedOut;
};

/// Tensor cores take each weight as bf16, which is off by up to 2^-8 of it. That bounds the error
/// of a sum, beside that of f32 arithmetic and the rounding of the result.
void expectWithinRounding(const Tensor &found, const AttentionReference::Result &expected,
                          const AttentionSetup &setup, bool isTiled, const char *name) {
  // A score's rounding error grows with its size, and so does a gradient.
  double ofF32 = 1e-5 * std::max(1.0F, setup.scale * setup.scale);
  double ofResult = found.element == Element::Bf16 ? 0x1p-8 : 0x1p-22;
  bool isLse = found.shape.size() == 3;
  EXPECT_TRUE(found.gapsAreIntact()) << name;
  for (int64_t index = 0; index < found.size; ++index) {
    int64_t row = isLse ? index % setup.queries : index / (found.shape[2] * found.shape[3]);
    double wanted = expected.values[index], got = found.get(index);
    if ((setup.extent > 0 && row >= setup.extent) || got == wanted)
      continue;
    ASSERT_NEAR(got, wanted,
                ofF32 + ofResult * std::abs(got) +
                    (isTiled ? 0x1p-8 : 0) * expected.magnitudes[index])
        << name << " at " << index << ", in row " << row;
  }
}

} // namespace

AttentionData::AttentionData(const AttentionSetup &setup, unsigned seed)
    : setup(setup), q(headsOf(setup, setup.queries, setup.heads, setup.size, 4 * seed + 1)),
      k(headsOf(setup, setup.keys(), setup.kvHeads, setup.size, 4 * seed + 2)),
      v(headsOf(setup, setup.keys(), setup.kvHeads, setup.valueSize, 4 * seed + 3)),
      dOut(headsOf(setup, setup.queries, setup.heads, setup.valueSize, 4 * seed + 4)),
      out(headsOf(setup, setup.queries, setup.heads, setup.valueSize)),
      lse(Element::F32, {setup.batch, setup.heads, setup.queries}),
      dq(headsOf(setup, setup.queries, setup.heads, setup.size)),
      dk(headsOf(setup, setup.keys(), setup.kvHeads, setup.size)),
      dv(headsOf(setup, setup.keys(), setup.kvHeads, setup.valueSize)) {
  std::mt19937 generator(seed);
  if (setup.wholeLength > 0)
    origin = drawOrigin(setup, generator);
  if (setup.spanWords > 0)
    spans = drawSpans(setup, generator);
  if (setup.extent > 0)
    for (Tensor *operand : {&q, &k, &v, &dOut})
      poisonFrom(*operand, 0, setup.extent);
}

std::vector<void *> AttentionData::forwardArguments() {
  std::vector<void *> arguments = {q.data(), k.data(), v.data()};
  if (setup.dropout != 0)
    arguments.push_back(random.data());
  for (std::vector<int32_t> *words : {&origin, &spans})
    if (!words->empty())
      arguments.push_back(words->data());
  arguments.insert(arguments.end(), {out.data(), lse.data()});
  return arguments;
}

void AttentionData::run(Kernels &kernels, const char *prefix, std::vector<void *> arguments,
                        int64_t workspace, Engine engine) {
  std::vector<float> scratch(workspace, NAN);
  auto extent = static_cast<int32_t>(setup.extent);
  if (workspace > 0)
    arguments.push_back(scratch.data());
  if (extent > 0)
    arguments.push_back(&extent);
  kernels.run(prefix, arguments, engine);
}

void AttentionData::runForward(Kernels &kernels, const AddedAttention &added, Engine engine) {
  run(kernels, "attention", forwardArguments(), added.forwardWorkspace, engine);
}

void AttentionData::runBackward(Kernels &kernels, const AddedAttention &added, Engine engine) {
  std::vector<void *> arguments = forwardArguments();
  arguments.insert(arguments.end(), {dOut.data(), dq.data(), dk.data(), dv.data()});
  run(kernels, "backward", arguments, added.backwardWorkspace, engine);
}

AttentionRules AttentionRules::of(const AttentionSetup &setup) {
  auto sees = [=](int64_t query, int64_t key) {
    return (!setup.causal || key <= query) && (setup.window == 0 || query - key < setup.window) &&
           (setup.chunk == 0 || query / setup.chunk == key / setup.chunk);
  };
  // Those of the greatest power of two of heads, and then every other one of twice as many.
  std::vector<double> slopes;
  auto power =
      static_cast<int64_t>(std::bit_floor<uint64_t>(std::max(setup.heads, setup.wholeHeads)));
  for (double step : {1.0, 0.5})
    for (int64_t head = 0; head < power; ++head)
      slopes.push_back(setup.alibi ? std::exp2(-8 * (head + step) / power) : 0);
  double cap = setup.softcap;
  return {sees, [=](double score, int64_t head, int64_t query, int64_t key) {
            return (cap != 0 ? cap * std::tanh(score / cap) : score) - slopes[head] * (query - key);
          }};
}

AttentionReference::AttentionReference(const AttentionData &data, const AttentionRules &rules)
    : out(data.out), lse(data.lse), dq(data.dq), dk(data.dk), dv(data.dv) {
  Definition definition(data, rules, *this);
  for (int64_t sequence = 0; sequence < data.setup.batch; ++sequence)
    for (int64_t head = 0; head < data.setup.heads; ++head)
      for (int64_t query = 0; query < definition.rowsOf(data.setup.queries); ++query)
        definition.attend(sequence, head, query);
}

void expectAttention(const AttentionSetup &setup, const Machine &machine,
                     const AttentionChoice &choice, unsigned seed,
                     const std::optional<AttentionRules> &rules) {
  Kernels kernels(machine);
  AddedAttention added = addAttentionKernels(kernels, setup, choice);
  SCOPED_TRACE(added.tilings);
  for (Engine engine : choice.isTiled ? kernels.engines() : std::vector{Engine::Emulator}) {
    SCOPED_TRACE(nameOf(engine));
    AttentionData data(setup, seed);
    // Only the kernels on tensor cores promise to ignore what lies after a KV cache's last token.
    for (int64_t sequence = 0; choice.isTiled && setup.cache > 0 && sequence < setup.batch;
         ++sequence)
      for (Tensor *operand : {&data.k, &data.v})
        poisonFrom(*operand, sequence, data.origin[4 * sequence + 2] + setup.queries);
    data.runForward(kernels, added, engine);
    AttentionReference expected(data, rules.value_or(AttentionRules::of(setup)));
    expectWithinRounding(data.out, expected.out, setup, choice.isTiled, "out");
    expectWithinRounding(data.lse, expected.lse, setup, choice.isTiled, "lse");
    if (setup.cache > 0)
      continue;
    data.runBackward(kernels, added, engine);
    expectWithinRounding(data.dq, expected.dq, setup, choice.isTiled, "dq");
    expectWithinRounding(data.dk, expected.dk, setup, choice.isTiled, "dk");
    expectWithinRounding(data.dv, expected.dv, setup, choice.isTiled, "dv");
  }
}

} // namespace lfc::test
