// The tilings that real shapes get must fit each chip's registers.

#include "test/gpu/AttentionKernels.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>

namespace lfc::test {
namespace {

struct RealCase {
  std::string name, chip;
  AttentionSetup setup;
};

/// The first is for every run, and all of them for a sweep.
std::vector<RealCase> realCases() {
  auto packed = [](int64_t size, int64_t valueSize) {
    return AttentionSetup{.queries = 16384,
                          .heads = 32,
                          .kvHeads = 8,
                          .size = size,
                          .valueSize = valueSize,
                          .scale = 0.1F,
                          .spanWords = 2,
                          .extent = 1};
  };
  AttentionSetup gemma = packed(256, 256), pairs = packed(128, 128);
  std::tie(gemma.softcap, gemma.window) = std::pair(50, 4096);
  std::tie(pairs.spanWords, pairs.alibi) = std::pair(5, true);
  const std::pair<const char *, AttentionSetup> setups[] = {
      {"128", packed(128, 128)},
      {"64", packed(64, 64)},
      {"Latent", packed(192, 128)},
      {"Gemma", gemma},
      {"512", packed(512, 512)},
      {"PairsWithAlibi", pairs},
      {"Dropout",
       {.batch = 16, .queries = 1024, .heads = 12, .kvHeads = 12, .size = 64, .dropout = 0.1F}},
      {"Decoding",
       {.batch = 8,
        .heads = 32,
        .kvHeads = 8,
        .size = 128,
        .cache = 8192,
        .wholeHeads = 32,
        .wholeLength = 8192}}};
  std::vector<RealCase> cases;
  for (const std::string chip : {"sm_90", "sm_80", "sm_100", "sm_120"})
    for (const auto &[name, setup] : setups)
      cases.push_back({chip + "_" + name, chip, setup});
  cases.resize(std::getenv("LFC_DRAWS") ? cases.size() : 1);
  return cases;
}

class RealAttention : public testing::TestWithParam<RealCase> {};

TEST_P(RealAttention, AssemblesWithNoSpillAndNoNote) {
  if (cudaToolkit().empty())
    GTEST_SKIP() << "no CUDA toolkit";
  Kernels kernels({.target = "cuda:" + GetParam().chip});
  std::cout << addAttentionKernels(kernels, GetParam().setup, {.isTiled = true}).tilings << "\n";
  std::string code = kernels.ptx();
  TemporaryFile ptx("ptx", code), cubin("cubin", ""), log("log", "");
  std::string chip = GetParam().chip + (code.find("wgmma") != std::string::npos ? "a" : "");
  ASSERT_EQ(runProgram({"/bin/sh", "-c", R"("$0" -v -arch="$1" "$2" -o "$3" 2> "$4")",
                        cudaToolkit() + "/bin/ptxas", chip, ptx.path, cubin.path, log.path}),
            0);
  std::stringstream report;
  report << std::ifstream(log.path).rdbuf();
  std::cout << report.str();
  using testing::ContainsRegex, testing::HasSubstr, testing::Not;
  EXPECT_THAT(report.str(), HasSubstr(" 0 bytes spill stores"));
  EXPECT_THAT(report.str(), Not(ContainsRegex(" [1-9][0-9]* bytes (stack|spill)")));
  EXPECT_THAT(report.str(), Not(HasSubstr("(C75"))); // which says that wgmma is serialized
}

INSTANTIATE_TEST_SUITE_P(, RealAttention, testing::ValuesIn(realCases()),
                         [](const auto &info) { return info.param.name; });

} // namespace
} // namespace lfc::test
