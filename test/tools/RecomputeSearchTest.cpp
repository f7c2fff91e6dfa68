#include "tools/lib/compiler/RecomputeSearch.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

namespace lfc {
namespace {

struct Found {
  std::string choice;
  int plans = 1;
};

/// Ranks of 32 layers. A layer keeps 100 bytes, 30 or 5, for each of its rank's `copies`.
Found search(const std::vector<uint64_t> &copies, uint64_t limit, uint64_t least = 0) {
  std::vector layers(copies.size(), std::vector<int64_t>(32));
  for (size_t rank = 0; rank < copies.size(); ++rank)
    std::iota(layers[rank].begin(), layers[rank].end(), 32 * rank);
  RecomputeSearch search(layers, limit);
  for (Found found;; ++found.plans) {
    Recomputation proposal = search.proposal();
    std::vector<uint64_t> bytes(copies.size());
    for (size_t layer = 0; layer < proposal.layers.size(); ++layer) {
      const std::string &mode = proposal.layers[layer];
      bytes[layer / 32] += copies[layer / 32] * (mode == "none" ? 100 : mode == "full" ? 5 : 30);
    }
    for (uint64_t &each : bytes)
      each = std::max(each, least);
    if (!search.revise(bytes))
      return {describe(proposal), found.plans};
  }
}

TEST(RecomputeSearch, FindsTheLeastThatFits) {
  EXPECT_EQ(search({1}, 3200).choice, "none");
  EXPECT_EQ(search({1}, 3199).choice, "selective in 1 of 32 layers");
  EXPECT_EQ(search({1}, 2500).choice, "selective in 10 of 32 layers");
  EXPECT_EQ(search({1}, 960).choice, "selective");
  EXPECT_EQ(search({1}, 900).choice, "full in 3 and selective in 29 of 32 layers");
  EXPECT_EQ(search({1}, 160).choice, "full");
  EXPECT_EQ(search({1}, 159).choice, "full");
}

TEST(RecomputeSearch, EachRankHasItsOwnShare) {
  EXPECT_EQ(search({2, 1}, 5000).choice, "selective in 10 of 64 layers");
}

TEST(RecomputeSearch, NeedsFewPlans) {
  for (uint64_t limit = 160; limit < 3200; limit += 7) {
    EXPECT_LE(search({4, 2, 1}, 4 * limit).plans, 6) << limit;
    EXPECT_LE(search({1}, limit, /*least=*/limit).plans, 12) << limit;
  }
}

} // namespace
} // namespace lfc
