// A scan's plain and tensor-core kernels, against its definition as a sum over pairs of tokens;
// and a delta rule's, against its recurrence.

#include "test/gpu/ScanKernels.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

namespace lfc::test {
namespace {

/// As shares of the root mean square of each head's, or group's, results. The plain kernels only
/// sum in f32. The others round weights, weighted values and states to bf16: errors of up to 2^-8
/// each, in terms that may be several times the typical result.
constexpr double plainScanTolerance = 2e-4, tiledScanTolerance = 0x1p-5;

struct ScanShape {
  int64_t batch = 1, length = 0, groups = 1, headsInGroup = 1, headSize = 0, stateSize = 0;
  /// Less than the length, it is passed as a count, and all that follows is NaN.
  int64_t realTokens = length;
  /// One token in so many starts a sample; 0 for no positions.
  int64_t meanSample = 0;
  bool hasScales = true;
  int64_t gap = 0;
  /// Not 0 for a delta rule, whose keys have unit length, and about this cosine with one another.
  double likeness = 0;
  bool decaysByChannel = false;
};

class ScanCase {
public:
  ScanCase(const ScanShape &shape, unsigned seed)
      : s(shape), heads(s.groups * s.headsInGroup), generator(seed),
        query(draw(Element::Bf16, {s.batch, s.length, s.groups, s.stateSize})),
        key(draw(Element::Bf16, query.shape)),
        value(draw(Element::Bf16, {s.batch, s.length, heads, s.headSize})),
        dOutput(draw(Element::Bf16, value.shape)),
        logDecay(draw(Element::F32, s.decaysByChannel
                                        ? std::vector{s.batch, s.length, heads, s.stateSize}
                                        : std::vector{s.batch, s.length, heads})),
        step(draw(Element::F32, {s.batch, s.length, heads})), skip(draw(Element::F32, step.shape)),
        positions(Element::I32, {s.batch, s.length}), count(Element::I32, {1}) {
    // One head, or channel, remembers across chunks, and the next forgets within a token or two.
    constexpr std::array rates = {0.01, 2.0, 0.2};
    for (int64_t at = 0; at < logDecay.size; ++at)
      logDecay.set(at,
                   -rates[at % logDecay.shape.back() % rates.size()] * (1 + logDecay.get(at) / 2));
    for (int64_t at = 0, position = 0; at < positions.size; ++at, ++position) {
      if (at % s.length == 0 || (s.meanSample > 0 && generator() % s.meanSample == 0))
        position = 0;
      positions.set(at, static_cast<double>(at % s.length < s.realTokens ? position : 1));
    }
    count.set(0, static_cast<double>(s.realTokens));
    if (isDelta())
      drawCorrections();
    for (int64_t head = 0; head < heads; ++head) {
      if (isDelta())
        followDeltaRule(head);
      for (int64_t later = 0; !isDelta() && later < s.batch * s.realTokens; ++later)
        addTerms(later, head);
    }
  }

  void check(const std::string &target, ScanOptions options) {
    options.isDelta = isDelta();
    auto scale = [&](Tensor &tensor) {
      return (isDelta() ? &tensor == &step || &tensor == &dStep : s.hasScales) ? &tensor : nullptr;
    };
    std::vector<Tensor *> forward = {&query,
                                     &key,
                                     &value,
                                     &logDecay,
                                     scale(step),
                                     scale(skip),
                                     s.meanSample > 0 ? &positions : nullptr,
                                     s.realTokens < s.length ? &count : nullptr};
    std::vector<Tensor *> backward = forward;
    forward.push_back(&output);
    backward.insert(backward.end(),
                    {&dOutput, &dQuery, &dKey, &dValue, &dLogDecay, scale(dStep), scale(dSkip)});
    forward.resize(backward.size());

    Kernels kernels({.target = target});
    int64_t forwardBytes = addScan(kernels, "forward", options, forward);
    int64_t backwardBytes = addScan(kernels, "backward", options, backward);
    auto run = [&](const char *name, const std::vector<Tensor *> &tensors, int64_t bytes,
                   Engine engine) {
      std::vector<void *> arguments;
      for (Tensor *tensor : tensors)
        if (tensor)
          arguments.push_back(tensor->data());
      Tensor workspace = Tensor(Element::F32, {1, bytes / 4 + 1}).aligned();
      arguments.insert(arguments.end(), bytes == 0 ? 0 : options.isPlain ? 1 : 2, workspace.data());
      kernels.run(name, arguments, engine);
      EXPECT_TRUE(std::isnan(workspace.get(bytes / 4))) << "written past the workspace";
    };
    for (Engine engine : kernels.engines()) {
      SCOPED_TRACE(nameOf(engine));
      for (Tensor *result : {&output, &dQuery, &dKey, &dValue, &dLogDecay, &dStep, &dSkip})
        *result = blank(*result);
      run("forward", forward, forwardBytes, engine);
      run("backward", backward, backwardBytes, engine);
      // Where keys nearly repeat, an output is the sum of all of its chunk's rounded updates.
      double tiled = s.likeness > 0.5 ? 2 * tiledScanTolerance : tiledScanTolerance;
      compareAll(options.isPlain ? plainScanTolerance : tiled);
    }
  }

private:
  bool isDelta() const { return s.likeness > 0; }

  Tensor blank(const Tensor &like) const {
    return Tensor(like.element, like.shape, s.gap).aligned();
  }

  void compareAll(double tolerance) const {
    compare(output, outputs, tolerance, "output");
    compare(dQuery, dQueries, tolerance, "d_query");
    compare(dKey, dKeys, tolerance, "d_key");
    compare(dValue, dValues, tolerance, "d_value");
    compare(dLogDecay, dLogDecays, tolerance, "d_log_decay");
    if (s.hasScales || isDelta())
      compare(dStep, dSteps, tolerance, "d_step");
    if (s.hasScales && !isDelta())
      compare(dSkip, dSkips, tolerance, "d_skip");
  }

  Tensor draw(Element element, std::vector<int64_t> shape) {
    Tensor tensor = Tensor::random(element, std::move(shape), s.gap, generator());
    for (int64_t at = tensor.size / s.length * s.realTokens; at < tensor.size; ++at)
      tensor.set(at, NAN);
    return tensor.aligned();
  }

  /// Of all the pairs whose later token this is, counted over the batch.
  void addTerms(int64_t later, int64_t head) {
    auto ofHead = [&](int64_t token) { return token * heads + head; };
    auto ofGroup = [&](int64_t token) { return token * s.groups + head / s.headsInGroup; };
    int64_t q = ofGroup(later) * s.stateSize, y = ofHead(later) * s.headSize;
    double logSum = 0;
    for (int64_t earlier = later; earlier >= later - positions.get(later); --earlier) {
      int64_t k = ofGroup(earlier) * s.stateSize, v = ofHead(earlier) * s.headSize;
      double score = 0, product = 0, decay = std::exp(logSum);
      for (int64_t n = 0; n < s.stateSize; ++n)
        score += queries[q + n] * keys[k + n];
      for (int64_t p = 0; p < s.headSize; ++p)
        product += dOutputs[y + p] * values[v + p];
      double weight = s.hasScales ? decay * step.get(ofHead(earlier)) : decay;
      double direct = s.hasScales && earlier == later ? skip.get(ofHead(later)) : 0;
      for (int64_t p = 0; p < s.headSize; ++p) {
        outputs[y + p] += (score * weight + direct) * values[v + p];
        dValues[v + p] += (score * weight + direct) * dOutputs[y + p];
      }
      for (int64_t n = 0; n < s.stateSize; ++n) {
        dQueries[q + n] += product * weight * keys[k + n];
        dKeys[k + n] += product * weight * queries[q + n];
      }
      dSteps[ofHead(earlier)] += product * score * decay;
      dSkips[ofHead(earlier)] += earlier == later ? product : 0;
      for (int64_t between = earlier + 1; between <= later; ++between)
        dLogDecays[ofHead(between)] += product * score * weight;
      logSum += logDecay.get(ofHead(earlier));
    }
  }

  void drawCorrections() {
    for (int64_t first = 0; first < key.size; first += s.stateSize) {
      std::vector<double> own(s.stateSize);
      for (int64_t n = 0; n < s.stateSize; ++n)
        own[n] = std::sqrt(s.likeness) + std::sqrt(3 - 3 * s.likeness) * key.get(first + n);
      double length = std::sqrt(std::inner_product(own.begin(), own.end(), own.begin(), 0.0));
      for (int64_t n = 0; n < s.stateSize; ++n)
        key.set(first + n, own[n] / length);
    }
    keys = key.values();
    for (int64_t at = 0; at < step.size; ++at)
      step.set(at, at % 17 == 5 ? 0 : std::abs(step.get(at)));
  }

  /// One head's tokens in turn, and then reverse-mode autodiff of that by hand.
  void followDeltaRule(int64_t head) {
    const int64_t tokens = s.batch * s.realTokens, size = s.headSize * s.stateSize;
    auto ofHead = [&](int64_t token) { return token * heads + head; };
    auto ofDecay = [&](int64_t token, int64_t k) {
      return s.decaysByChannel ? ofHead(token) * s.stateSize + k % s.stateSize : ofHead(token);
    };
    auto decayAt = [&](int64_t token, int64_t k) {
      return positions.get(token) == 0 ? 0 : std::exp(logDecay.get(ofDecay(token, k)));
    };
    // The body gets an element's index in a state, in the value and in the key.
    auto forEachElement = [&](int64_t token, auto body) {
      int64_t first = (token * s.groups + head / s.headsInGroup) * s.stateSize;
      for (int64_t at = 0; at < size; ++at)
        body(at, ofHead(token) * s.headSize + at / s.stateSize, first + at % s.stateSize);
    };
    std::vector<Numbers> decayed;
    Numbers state(size), errors = values;
    for (int64_t token = 0; token < tokens; ++token) {
      double beta = step.get(ofHead(token));
      forEachElement(token, [&](int64_t at, int64_t v, int64_t k) {
        errors[v] -= (state[at] *= decayAt(token, k)) * keys[k];
      });
      decayed.push_back(state);
      forEachElement(token, [&](int64_t at, int64_t v, int64_t k) {
        outputs[v] += (state[at] += beta * errors[v] * keys[k]) * queries[k];
        dQueries[k] += state[at] * dOutputs[v];
      });
    }
    Numbers dState(size);
    for (int64_t token = tokens - 1; token >= 0; --token) {
      double beta = step.get(ofHead(token));
      forEachElement(token, [&](int64_t at, int64_t v, int64_t k) {
        dState[at] += dOutputs[v] * queries[k];
        dValues[v] += dState[at] * beta * keys[k];
        dSteps[ofHead(token)] += dState[at] * errors[v] * keys[k];
        dKeys[k] += dState[at] * beta * errors[v];
      });
      forEachElement(token, [&](int64_t at, int64_t v, int64_t k) {
        dKeys[k] -= dValues[v] * decayed[token][at];
        dState[at] -= dValues[v] * keys[k];
        dLogDecays[ofDecay(token, k)] += dState[at] * decayed[token][at];
        dState[at] *= decayAt(token, k);
      });
    }
  }

  /// An error is set against the size of its head's values. A channel that decays slowly has larger
  /// ones than its head, as a slow head has than the others, and then its own count.
  void compare(const Tensor &actual, const std::vector<double> &expected, double tolerance,
               const char *name) const {
    EXPECT_TRUE(actual.gapsAreIntact()) << name;
    int64_t parts = actual.shape[2], width = actual.shape.size() == 4 ? actual.shape[3] : 1;
    int64_t real = actual.size / s.length * s.realTokens;
    std::vector<double> ofHeads(parts), ofChannels(parts * width);
    for (int64_t at = 0; at < real; ++at) {
      ofHeads[at / width % parts] += expected[at] * expected[at] * parts / real;
      ofChannels[at % (parts * width)] += expected[at] * expected[at] * parts * width / real;
    }
    auto sizeAt = [&](int64_t at) {
      double own = s.decaysByChannel ? ofChannels[at % (parts * width)] : 0;
      return std::sqrt(std::max(ofHeads[at / width % parts], own));
    };
    double rounding = actual.element == Element::Bf16 ? 0x1p-8 : 0;
    for (int64_t at = 0; at < real; ++at)
      ASSERT_NEAR(actual.get(at), expected[at],
                  tolerance * sizeAt(at) + rounding * std::abs(expected[at]))
          << name << " of token " << at / width / parts << ", head or group " << at / width % parts;
  }

  ScanShape s;
  int64_t heads;
  std::mt19937 generator;
  Tensor query, key, value, dOutput, logDecay, step, skip, positions, count;
  Tensor output = blank(value), dValue = output, dQuery = blank(query), dKey = dQuery;
  Tensor dLogDecay = blank(logDecay), dStep = blank(step), dSkip = dStep;
  using Numbers = std::vector<double>;
  Numbers queries = query.values(), keys = key.values(), values = value.values(),
          dOutputs = dOutput.values();
  Numbers outputs = Numbers(value.size), dValues = outputs;
  Numbers dQueries = Numbers(query.size), dKeys = dQueries;
  Numbers dLogDecays = Numbers(logDecay.size), dSteps = Numbers(step.size), dSkips = dSteps;
};

void checkDrawnScan(const std::string &target, bool isPlain, unsigned seed, double likeness = 0) {
  std::mt19937 generator(seed);
  auto upTo = [&](int64_t most) { return static_cast<int64_t>(generator() % most) + 1; };
  int64_t chunk = int64_t{8} << upTo(2);
  ScanShape s{upTo(2), 2 * chunk + upTo(2 * chunk), upTo(2), upTo(4), 8 * upTo(4), 8 * upTo(5)};
  if (s.batch == 1)
    s.realTokens = s.length - upTo(2 * chunk) + 1;
  s.meanSample = std::array<int64_t, 4>{0, 4, chunk, 2 * chunk}[upTo(4) - 1];
  s.hasScales = upTo(4) > 1;
  s.gap = 8 * (upTo(2) - 1);
  s.likeness = likeness;
  ScanOptions options{isPlain, chunk, upTo(2) == 1 ? 1 : 132};
  SCOPED_TRACE(fmt::format("seed {}: {} x {} tokens ({} real), {} x {} heads of {} x {}, chunks of "
                           "{}, samples of {}, {} multiprocessors",
                           seed, s.batch, s.length, s.realTokens, s.groups, s.headsInGroup,
                           s.headSize, s.stateSize, chunk, s.meanSample, options.multiprocessors));
  ScanCase(s, seed).check(target, options);
}

TEST(Scan, PlainKernelsMatchTheDefinition) {
  ScanCase({1, 23, 2, 3, 24, 10, 20, 6}, 1).check("cuda:sm_80", {true, 16});
}

TEST(Scan, SamplesStartAnywhereAndPaddingIsNeverRead) {
  ScanCase({1, 90, 2, 3, 8, 24, 70, 30}, 2).check("cuda:sm_80", {false, 16, 132});
}

TEST(Scan, ABlockTakesSeveralHeadsOfWholeSequences) {
  ScanCase({2, 41, 1, 4, 16, 16}, 3).check("rocm:gfx942", {false, 16});
}

TEST(DeltaRule, PlainKernelsMatchTheRecurrence) {
  ScanCase({1, 23, 2, 3, 24, 10, 20, 6, true, 0, 0.3}, 1).check("cuda:sm_80", {true, 16});
}

TEST(DeltaRule, SamplesStartAnywhereAndPaddingIsNeverRead) {
  ScanCase({1, 90, 2, 3, 8, 24, 70, 30, true, 0, 0.3}, 2).check("cuda:sm_80", {false, 16, 132});
}

TEST(DeltaRule, EachChannelMayHaveItsOwnDecay) {
  for (bool isPlain : {true, false})
    ScanCase({1, 50, 2, 1, 8, 40, 45, 20, true, 0, 0.3, true}, 3)
        .check("cuda:sm_80", {isPlain, 16});
}

class LongScan : public testing::TestWithParam<const char *> {};

TEST_P(LongScan, DrawnShapesMatchTheDefinition) {
  auto first = static_cast<unsigned>(std::string_view(GetParam()).size() * 100 + GetParam()[1]);
  for (unsigned seed = first; seed < first + 3; ++seed)
    checkDrawnScan(GetParam(), /*isPlain=*/seed == first, seed);
}

TEST_P(LongScan, Mamba2sSizesMatchTheDefinition) {
  ScanCase({1, 300, 1, 3, 64, 128, 300, 200}, 4).check(GetParam(), {false, 128});
}

TEST_P(LongScan, TheLargestHeadsMatchTheDefinition) {
  // 28 KiB of shared memory hold no head of more than one panel.
  int64_t headSize = std::string_view(GetParam()) == "musa:mp_22" ? 56 : 96;
  ScanCase({1, 150, 1, 2, headSize, 32, 140, 100}, 5).check(GetParam(), {false, 128, 132});
}

TEST_P(LongScan, DrawnDeltaRulesMatchTheRecurrence) {
  auto first = static_cast<unsigned>(std::string_view(GetParam()).size() * 200 + GetParam()[1]);
  for (unsigned seed = first; seed < first + 2; ++seed)
    checkDrawnScan(GetParam(), /*isPlain=*/false, seed, 0.1);
}

TEST_P(LongScan, QwensDeltaRuleMatchesTheRecurrence) {
  int64_t size = std::string_view(GetParam()) == "musa:mp_22" ? 32 : 128;
  ScanCase({1, 150, 1, 2, size, size, 140, 100, true, 0, 0.3}, 7).check(GetParam(), {false, 64});
}

TEST_P(LongScan, KimisDeltaRuleMatchesTheRecurrence) {
  int64_t size = std::string_view(GetParam()) == "musa:mp_22" ? 32 : 128;
  ScanCase({1, 150, 1, 1, size, size, 140, 100, true, 0, 0.3, true}, 7)
      .check(GetParam(), {false, 64});
  ScanCase({2, 70, 2, 1, 24, 16, 70, 0, true, 8, 0.1, true}, 9).check(GetParam(), {false, 32});
}

TEST(LongDeltaRule, ErrorsDoNotGrowFromChunkToChunkWhereKeysRepeat) {
  ScanCase({1, 400, 1, 1, 16, 16, 400, 0, true, 0, 0.9}, 8).check("cuda:sm_80", {false, 64});
}

TEST(LongWideScan, TheLargestStateMatchesTheDefinition) {
  ScanCase({1, 140, 1, 2, 64, 256, 140, 100}, 6).check("cuda:sm_90", {false, 128, 132});
}

INSTANTIATE_TEST_SUITE_P(Long, LongScan,
                         testing::Values("cuda:sm_80", "cuda:sm_90", "rocm:gfx942", "musa:mp_22",
                                         "maca:xcore1000"));

} // namespace
} // namespace lfc::test
