#include "codegen/targets/AttentionLibrary.h"
#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/support/Subprocess.h"
#include "tools/lib/compiler/targets/Descriptions.h"

#include <gmock/gmock.h>

namespace lfc::targets {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Description : public testing::Test {
protected:
  codegen::Target read(const std::string &text, const std::string &choice = "") {
    writeFile(folder / "card.yaml", text);
    return findGpu((folder / "card.yaml").string() + choice).value();
  }

  TemporaryFolder folder;
};

TEST_F(Description, ShipsEachChip) {
  for (auto [name, warp, gibibytes] : {std::tuple{"cuda:sm_80", 32, 78},
                                       {"cuda:sm_89", 32, 43},
                                       {"cuda:sm_90", 32, 78},
                                       {"cuda:h200", 32, 138},
                                       {"cuda:sm_100", 32, 176},
                                       {"cuda:sm_120", 32, 30},
                                       {"rocm:gfx90a", 64, 62},
                                       {"rocm:gfx942", 64, 188},
                                       {"rocm:gfx950", 64, 284},
                                       {"musa:mp_22", 128, 44},
                                       {"musa:mp_31", 32, 78},
                                       {"maca:xcore1000", 64, 60}}) {
    codegen::GpuDescription gpu = *findGpu(name).value().gpu;
    EXPECT_EQ(gpu.warpWidth, warp) << name;
    EXPECT_EQ(gpu.usableBytes >> 30, gibibytes) << name;
  }
  EXPECT_FALSE(findGpu("cuda:sm_70"));
}

TEST_F(Description, SaysWherePackedSamplesAreCheap) {
  // For 4,096 tokens, for 65,536, with `deterministic`, and in a ring.
  for (auto [name, wanted] : {std::pair{"cuda:sm_80", std::array{true, false, false, false}},
                              {"cuda:sm_120", {true, false, false, false}},
                              {"cuda:sm_90", {true, true, false, false}},
                              {"cuda:sm_100", {true, true, true, false}},
                              {"nvcc:sm_90", {true, true, true, true}}}) {
    codegen::GpuDescription gpu = *findGpu(name).value().gpu;
    auto prefers = [&](int64_t tokens, bool deterministic, bool hasRing) {
      schema::AttentionCall call;
      call.batch = 1;
      call.length = tokens;
      call.keySize = call.valueSize = 128;
      call.hasSpans = true;
      call.deterministic = deterministic;
      return prefersPackedSamples(gpu, call, hasRing);
    };
    std::array found = {prefers(4096, false, false), prefers(65536, false, false),
                        prefers(4096, true, false), prefers(4096, false, true)};
    EXPECT_EQ(found, wanted) << name;
  }
}

TEST_F(Description, EachLevelChangesWhatItNames) {
  std::string text = "like: rocm:mi300x\nmemory: 1GiB\nproducts: none\nchips:\n"
                     "  gfx900: {versions: 9.10, cards: {small: {}, large: {memory: 2GiB}}}\n"
                     "  gfx906: {tflops: {bf16: none}}\n";
  codegen::Target first = read(text);
  EXPECT_EQ(first.name, "card:gfx900");
  EXPECT_EQ(first.gpu->usableBytes, 1U << 30);
  EXPECT_EQ(first.gpu->fp8Encoding, "e4m3fnuz");
  EXPECT_THAT(first.gpu->settings["versions"], ElementsAre("9.10"));
  EXPECT_FALSE(first.gpu->settings.contains("products.symbols.gemm"));
  EXPECT_EQ(read(text, ":large").gpu->usableBytes, 2U << 30);
  codegen::GpuDescription second = *read(text, ":gfx906").gpu;
  EXPECT_EQ(second.chip, "gfx906");
  EXPECT_EQ(second.peakBf16Flops, 0);
  EXPECT_GT(second.peakF32Flops, 0);
  EXPECT_THAT([&] { read(text, ":three"); },
              testing::ThrowsMessage<InputError>(HasSubstr("card:large")));
}

TEST_F(Description, ReadsAFileAsPeopleSaveIt) {
  codegen::Target target = read("\xEF\xBB\xBF---\r\nlike: 'musa:mp_31'\r\nmemory: 48 GB\r\n"
                                "driver: {values: {buffer_end: 0x03}}\r\n"
                                "sdk: {folders: sdk}\r\nknown_failures:\r\nenvironment: {A: "
                                "'none'}\r\ncard: >\r\n  Two\r\n  lines\r\n");
  EXPECT_THAT(target.gpu->settings["sdk.folders"],
              ElementsAre(std::filesystem::weakly_canonical(folder / "sdk").string()));
  EXPECT_THAT(target.gpu->settings["environment.A"], ElementsAre("none"));
  EXPECT_THAT(target.gpu->settings["card"], ElementsAre("Two lines"));
  EXPECT_EQ(target.gpu->usableBytes, 48'000'000'000U);
  EXPECT_THAT(target.gpu->settings["driver.values.buffer_end"], ElementsAre("3"));
}

TEST_F(Description, AnMmaHoldsEachElementOnce) {
  const std::pair<const char *, const char *> cases[] = {
      {"{a: {registers: [k1, m8, m8]}}", "a takes steps along m and k, each once"},
      {"{b: {registers: [k1, m8]}}", "b takes steps along n and k, each once"},
      {"{b: {registers: [k1]}}", "they must be m x k, n x k and m x n"},
      {"{c: {lanes: [n2, n4, m1, m2]}}", "mma.c.lanes"},
      {"{c: {registers: [n1, m3]}}", "mma.c.registers"},
      {"{with: [tcgen05]}", "mma.with"},
  };
  for (auto [mma, message] : cases)
    EXPECT_THAT([&] { read(fmt::format("like: cuda:sm_80\nmma: {}\n", mma)); },
                testing::ThrowsMessage<InputError>(HasSubstr(message)))
        << mma;
  EXPECT_FALSE(read("like: cuda:sm_80\nmma: none\n").gpu.value().mma);
}

TEST_F(Description, AMalformedOneIsRefusedWithItsKey) {
  const std::pair<const char *, const char *> cases[] = {
      {"warp_width: 48", "card.yaml:2: warp_width is 48, but must be a power of two"},
      {"warp_width:", "warp_width is empty"},
      {"warp_width: none", "warp_width is missing"},
      {"warp: 32", "warp is no key"},
      {"shared_memory: 16KiB", "from 28KiB"},
      {"memory: 48", "needs a unit"},
      {"versions: [9]", "versions[0] is 9"},
      {"tflops: 100", "bf16, f32, fp8"},
      {"code: {route: spirv}", "nvvm, rocdl or source"},
      {"code: {arguments: [-O2]}", "code.arguments lacks {source}"},
      {"code: {compiler: none}", "code.compiler is missing"},
      {"driver: {symbols: {lunch: x}}", "driver.symbols.lunch is no key"},
      {"driver: {symbols: {launch: none}}", "driver.symbols.launch is missing"},
      {"driver: {symbols: {begin_capture: x}}", "driver.symbols.end_capture is missing"},
      {"driver: {arguments: buffer}", "driver.values.buffer_pointer is missing"},
      {"products: {values: {bf16: fourteen}}", "products.values.bf16 is fourteen"},
      {"products: {fp8: tensor}", "products.fp8 is tensor"},
      {"known_failures: [kernels]", "known_failures is [kernels]"},
      {"code: {arguments: '-o {output} {source}'}", "no shell splits it"},
      {"code: {headers: <a.h>}", "no brackets"},
      {"code: {route: rocdl}", "the route rocdl has no use for it"},
      {"attention: {library: cudnn}", "needs NVIDIA's driver"},
      {"products: {library: none}", "`products: none`"},
      {"chips: [a]", "chips must map"},
      {"chips: {a: {cards: {a: {}}}}", "two chips or cards"},
      {"chips: {a: {like: x}}", "`like` cannot stand here"},
  };
  for (auto [line, message] : cases)
    EXPECT_THAT([&] { read(fmt::format("like: musa:mp_31\n{}\n", line)); },
                testing::ThrowsMessage<InputError>(HasSubstr(message)))
        << line;
  for (auto [text, message] : {std::pair{"", "a map of keys"},
                               {"chip: x", "warp_width is missing"},
                               {"like: rocm:gfx942\nchip: gfx1100", "gfx1100 has warps of 32"},
                               {"like: cuda:h100\nwarp_width: 64", "warp_width is 64"},
                               {"like: musa", "musa:mp_22"},
                               {"like: card.yaml", "name each other"},
                               {"like: absent.yaml", "absent.yaml"}})
    EXPECT_THAT([&] { read(text); }, testing::ThrowsMessage<InputError>(HasSubstr(message)))
        << text;
}

} // namespace
} // namespace lfc::targets
