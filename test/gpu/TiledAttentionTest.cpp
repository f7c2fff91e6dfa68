// The kernels on tensor cores.

#include "test/gpu/AttentionReference.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <random>

namespace lfc::test {
namespace {

struct TiledCase {
  const char *name, *target;
  AttentionSetup setup;
  int64_t parts = 0;
};

class TiledAttention : public testing::TestWithParam<TiledCase> {};

TEST_P(TiledAttention, MatchesTheDefinition) {
  expectAttention(GetParam().setup, {.target = GetParam().target},
                  {.isTiled = true, .parts = GetParam().parts});
}

// clang-format off
const TiledCase tiledCases[] = {
    {"HopperPackedWithAnExtent", "cuda:sm_90", {.queries = 256, .heads = 2, .size = 32, .scale = 0.3F, .softcap = 1.5F, .spanWords = 5, .extent = 171}},
    {"AmpereDropoutInParts", "cuda:sm_80", {.queries = 75, .heads = 4, .size = 24, .scale = 0.5F, .dropout = 0.2F}, 2},
    {"AmpereDecoding", "cuda:sm_80", {.batch = 3, .queries = 2, .heads = 6, .kvHeads = 2, .cache = 400, .scale = 0.5F, .chunk = 300, .alibi = true, .wholeHeads = 12, .wholeLength = 400}},
    {"AmdBlockOfARing", "rocm:gfx942", {.queries = 70, .heads = 2, .size = 32, .valueSize = 16, .scale = 0.3F, .window = 50, .wholeHeads = 4, .wholeLength = 140}},
    {"MooreThreadsNotCausal", "musa:mp_22", {.queries = 50, .size = 20, .padding = 1, .isAligned = false, .scale = 0.3F, .causal = false}},
    {"MetaxScoresThatOverflowExp", "maca:xcore1000", {.queries = 60, .size = 8, .scale = 40, .window = 5}},
};
// clang-format on

INSTANTIATE_TEST_SUITE_P(, TiledAttention, testing::ValuesIn(tiledCases),
                         [](const auto &info) { return info.param.name; });

AttentionSetup drawSetup(unsigned seed) {
  std::mt19937 generator(seed);
  auto upTo = [&](int64_t most) { return 1 + static_cast<int64_t>(generator() % most); };
  auto oneIn = [&](int64_t count) { return upTo(count) == 1; };
  auto among = [&](std::vector<int64_t> choices) { return choices[upTo(std::ssize(choices)) - 1]; };

  AttentionSetup setup;
  setup.size = among({8, 16, 23, 32, 48, 64, 64, 80, 128, 128, 192, 256, 512});
  setup.valueSize = setup.size == 192 ? 128 : oneIn(5) ? upTo(setup.size) : setup.size;
  bool isWide = setup.size > 64;
  setup.batch = isWide ? 1 : upTo(2);
  setup.queries = oneIn(4) ? 64 * upTo(3) : upTo(isWide ? 150 : 300);
  setup.kvHeads = isWide ? 1 : upTo(2);
  setup.heads = setup.kvHeads * upTo(isWide ? 2 : 3);
  setup.padding = among({0, 0, 0, 8, 8, 3});
  setup.isAligned = !oneIn(10);
  setup.scale = (oneIn(10) ? -4.0F : 4.0F) / std::sqrt(static_cast<float>(setup.size));

  bool isCached = oneIn(4);
  setup.causal = isCached || !oneIn(5);
  setup.window = setup.causal && oneIn(3) ? upTo(150) : 0;
  setup.chunk = setup.causal && oneIn(4) ? upTo(150) : 0;
  setup.softcap = oneIn(4) ? 1.5F : 0;
  setup.alibi = setup.causal && oneIn(4);
  if (isCached) {
    setup.queries = oneIn(4) ? setup.queries : among({1, 1, 3, 16});
    setup.wholeLength = setup.cache = setup.queries + upTo(700);
    setup.wholeHeads = setup.heads * upTo(2);
    return setup;
  }
  setup.dropout = oneIn(3) ? 0.3F : 0;
  setup.spanWords = among({0, 2, setup.causal ? 5 : 2});
  if (oneIn(3)) {
    setup.wholeHeads = setup.heads * upTo(2);
    setup.wholeLength = setup.queries * upTo(3);
  } else if (setup.batch == 1 && oneIn(2)) {
    setup.extent = upTo(setup.queries);
  }
  return setup;
}

std::string describe(const AttentionSetup &s) {
  return fmt::format("{} x {} queries, {} heads over {} of {}/{} + {}, aligned {}, cache {}, scale "
                     "{}, causal {}, window {}, chunk {}, cap {}, ALiBi {}, dropout {}, whole {} x "
                     "{}, span words {}, extent {}",
                     s.batch, s.queries, s.heads, s.kvHeads, s.size, s.valueSize, s.padding,
                     s.isAligned, s.cache, s.scale, s.causal, s.window, s.chunk, s.softcap, s.alibi,
                     s.dropout, s.wholeHeads, s.wholeLength, s.spanWords, s.extent);
}

class DrawnAttention : public testing::TestWithParam<unsigned> {};

// Tilings are drawn too, as shapes that are quick to emulate would never choose most of them.
TEST_P(DrawnAttention, MatchesTheDefinition) {
  const std::array targets = {"cuda:sm_90", "musa:mp_22", "cuda:sm_80", "rocm:gfx942",
                              "maca:xcore1000"};
  unsigned seed = GetParam();
  AttentionSetup setup = drawSetup(seed);
  Machine machine{.target = targets[seed % targets.size()]};
  SCOPED_TRACE(machine.target + ": " + describe(setup));
  int64_t parts = seed % 3 == 0 ? setup.heads / setup.kvHeads : 1;
  expectAttention(setup, machine, {.isTiled = true, .seed = seed, .parts = parts}, seed);
}

unsigned drawCount() {
  const char *count = std::getenv("LFC_DRAWS");
  return count ? std::stoul(count) : 2;
}

INSTANTIATE_TEST_SUITE_P(, DrawnAttention, testing::Range(0U, drawCount()));

} // namespace
} // namespace lfc::test
