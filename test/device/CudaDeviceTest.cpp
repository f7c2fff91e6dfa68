#include "runtime/device/gpu/base/Library.h"
#include "runtime/ranks/Launcher.h"
#include "runtime/support/Error.h"
#include "runtime/support/Pulse.h"
#include "runtime/support/Subprocess.h"
#include "test/device/CudaTest.h"
#include "test/device/Reference.h"
#include "tools/lib/compiler/targets/Probe.h"

#include <fstream>

namespace lfc::test {
namespace {

using enum ElementType;
using mock::gpu;
using testing::AllOf;
using testing::HasSubstr;
using CudaDevice = CudaTest;

TEST_F(CudaDevice, BatchesOfMatmulsMatchTheReference) {
  std::vector<const schema::GemmT *> gemms;
  gemms.reserve(8);
  for (int options = 0; options < 8; ++options)
    gemms.push_back(&program.addGemm({5, 7, 11, (options & 1) != 0, (options & 2) != 0, false,
                                      false, F32, F32, 3, 0.5, (options & 4) != 0 ? -3.F : 0}));
  Memory expected = program.memory;
  std::vector<const schema::ViewT *> results;
  for (const schema::GemmT *gemm : gemms) {
    referenceGemm(expected, *gemm);
    results.push_back(gemm->c.get());
  }
  expectMatch(program.run(*open()), expected, results, 2e-6);
}

TEST_F(CudaDevice, MatmulsOfEveryKindMatchTheReference) {
  schema::Range workspace = program.reserve(4096);
  std::vector<const schema::GemmT *> gemms;
  for (auto [input, output] : {std::pair(F32, F32), std::pair(BF16, F32), std::pair(BF16, BF16)})
    for (int options = 0; options < 32; ++options) {
      schema::GemmT &gemm =
          program.addGemm({5, 7, 11, (options & 1) != 0, (options & 2) != 0, (options & 4) != 0,
                           (options & 8) != 0, input, output});
      gemm.workspace = std::make_unique<schema::Range>(workspace.offset() + 16, 4000);
      gemms.push_back(&gemm);
    }
  Memory expected = program.memory;
  for (const schema::GemmT *gemm : gemms)
    referenceGemm(expected, *gemm);
  Memory found = program.run(*open());
  for (const schema::GemmT *gemm : gemms)
    for (int64_t element = 0; element < elementCount(*gemm->c); ++element) {
      float wanted = get(expected, *gemm->c, element);
      ASSERT_NEAR(get(found, *gemm->c, element), wanted,
                  gemm->c->type == BF16 ? 0x1p-7 * std::abs(wanted) : 1e-5);
    }
  // Each matmul came twice, and accumulation needs no plan of its own.
  EXPECT_EQ(gpu.plans, 3 * 8);
}

TEST_F(CudaDevice, MatmulsKeepToTheirOperandsAlignment) {
  program.addGemm({4, 4, 4}); // a plan for aligned operands, which the next must not take
  schema::GemmT &gemm = program.addGemm({4, 4, 4});
  program.addGemm({4, 4, 4}).b->offset += 4;
  gemm.a->offset += 8;
  gemm.c->offset += 16;
  open();
  EXPECT_EQ(gpu.plans, 3);
}

TEST_F(CudaDevice, StepsReplayOneGraphWithoutWaitingOrAllocating) {
  constexpr int64_t items = 4096, steps = 10;
  auto [x, y] = program.addSine(items);
  program.artifact.kernels[0]->grid = items / 2;
  program.artifact.kernels[0]->block = 2;
  auto device = open();
  int handlesMade = gpu.handlesMade;
  gpu.waits = 0;

  float expected = 0; // the arena starts zeroed
  std::vector<float> values;
  for (int step = 0; step < steps; ++step) {
    values.assign(items, step);
    device->upload(x.offset, std::as_bytes(std::span(values)));
    device->invoke({});
    expected += std::sin(values[0]);
  }
  EXPECT_EQ(gpu.waits, 0);
  device->download(y.offset, std::as_writable_bytes(std::span(values)));
  EXPECT_THAT(values, testing::Each(expected));
  EXPECT_EQ(gpu.graphLaunches, steps);
  EXPECT_EQ(gpu.eagerLaunches, 0);
  EXPECT_EQ(gpu.handlesMade, handlesMade);
}

TEST_F(CudaDevice, UploadsMoreThanItsStagingHolds) {
  std::vector<uint32_t> sent(10'000'001), received(sent.size());
  uint32_t *word = sent.data();
  for (uint32_t index = 0; index < sent.size(); index += 1000)
    word[index] = index;
  program.artifact.programs[0]->arena_bytes = 4 * sent.size() + 12;
  auto device = open();
  device->upload(12, std::as_bytes(std::span(sent)));
  device->download(12, std::as_writable_bytes(std::span(received)));
  EXPECT_TRUE(received == sent);
}

TEST_F(CudaDevice, RunsOnlyCubinsThatFitTheChip) {
  gpu.major = 8, gpu.minor = 6;
  for (const char *chip : {"cuda:sm_80", "cuda:sm_86"}) {
    program.aimAt(chip);
    EXPECT_EQ(open()->name(), "Mock GPU");
  }
  for (const char *chip : {"cuda:sm_89", "cuda:sm_90"}) {
    program.aimAt(chip);
    EXPECT_THAT(refusal(program.pack()), AllOf(HasSubstr(chip), HasSubstr("has version 8.6")));
  }
}

TEST_F(CudaDevice, DetectsTheGpuOrItsAbsence) {
  gpu.major = 12;
  EXPECT_EQ(targets::detectGpu().value().target, "cuda:sm_120");
  EXPECT_EQ(targets::detectGpu().value().gpu->usableBytes(), uint64_t{79} << 30);
  gpu.major = 8, gpu.minor = 7;
  EXPECT_EQ(targets::detectGpu().value().target, "cuda:sm_86");
  gpu.present = false;
  EXPECT_FALSE(targets::detectGpu());
  EXPECT_THAT(refusal(program.pack()), HasSubstr("no usable GPU"));
}

TEST_F(CudaDevice, TakesTheGpuOfItsLocalRank) {
  ScopedVariable rank("RANK", "10"), size("WORLD_SIZE", "16"), local("LOCAL_RANK", "2");
  gpu.count = 4;
  open();
  EXPECT_EQ(gpu.retainedGpu, 2);
  gpu.count = 1; // the launcher shows each rank its own
  open();
  EXPECT_EQ(gpu.retainedGpu, 0);
  gpu.count = 2;
  EXPECT_THAT(refusal(program.pack()), AllOf(HasSubstr("3 ranks"), HasSubstr("2 GPUs")));

  ScopedVariable sharing("LFC_SHARE_GPUS", "1"), host("NCCL_HOSTID", "");
  open();
  EXPECT_STREQ(std::getenv("NCCL_HOSTID"), "lfc-rank-10");
}

TEST_F(CudaDevice, DetectionWarnsOfABrokenDriver) {
  gpu.driverWorks = false;
  testing::internal::CaptureStderr();
  EXPECT_FALSE(targets::detectGpu());
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("error 803"));
}

TEST_F(CudaDevice, RefusesAnArenaThatCannotFit) {
  program.artifact.programs[0]->arena_bytes = uint64_t{81} << 30;
  EXPECT_THAT(refusal(program.pack()), AllOf(HasSubstr("needs 81.00 GiB"), HasSubstr("80.00")));
}

TEST_F(CudaDevice, RefusesCodeThatDoesNotLoad) {
  program.addSine(1);
  program.artifact.kernels[0]->grid = uint64_t{1} << 32;
  EXPECT_THAT(refusal(program.pack()), HasSubstr("4294967296 blocks"));
  program.artifact.kernels[0]->name = "absent";
  EXPECT_THAT(refusal(program.pack()), HasSubstr("kernel 'absent'"));
  program.artifact.modules[0]->code.assign(100, 1);
  EXPECT_THAT(refusal(program.pack()), HasSubstr("cannot load the artifact's kernels"));
}

TEST_F(CudaDevice, RefusesAMatmulThatHasNoAlgorithm) {
  program.addGemm({.m = 2, .n = 3, .k = 4, .output = BF16});
  EXPECT_THAT(refusal(program.pack()), HasSubstr("2 x 3 x 4 matmul from F32 to BF16"));
}

TEST_F(CudaDevice, AFailedLaunchEndsTheCapture) {
  program.addSine(1);
  program.artifact.kernels[0]->block = 2048;
  EXPECT_THAT([&] { open(); }, testing::ThrowsMessage<RunError>(HasSubstr("launch addSine")));
}

TEST_F(CudaDevice, ADownloadCountsAsWaiting) {
  program.addSine(1);
  auto device = open();
  std::vector<int> waiters;
  gpu.onBlocking = [&] { waiters.push_back(pulse::waiters); };
  device->invoke({});
  device->download(0, program.memory);
  gpu.onBlocking = nullptr;
  EXPECT_THAT(waiters, testing::ElementsAre(1));
}

TEST_F(CudaDevice, AFailureWithLittleMemoryLeftPointsToTheLimit) {
  schema::GemmT &gemm = program.addGemm({2, 3, 4});
  gpu.freeBytes = 40 << 20;
  EXPECT_EQ(open()->freeBytes(), 40 << 20);
  gemm.c->type = BF16;
  EXPECT_THAT(refusal(program.pack()), AllOf(HasSubstr("no algorithm"), HasSubstr("40 MiB free"),
                                             HasSubstr("memory_limit")));
  gpu.freeBytes = 1 << 30;
  EXPECT_THAT(refusal(program.pack()), testing::Not(HasSubstr("memory_limit")));
}

TEST_F(CudaDevice, SetsWhatTheVendorsLibrariesNeed) {
  unsetenv("ROCBLAS_STREAM_ORDER_ALLOC");
  program.aimAt("rocm:gfx942");
  refusal(program.pack());
  EXPECT_STREQ(std::getenv("ROCBLAS_STREAM_ORDER_ALLOC"), "1");
}

TEST_F(CudaDevice, OnlyOneOfSeveralRanksGetsMoreQueues) {
  constexpr const char *queues = "CUDA_DEVICE_MAX_CONNECTIONS";
  unsetenv(queues);
  runtime::gpu::Binding binding(*program.pack().target());
  runtime::gpu::GpuInfo::ofThisRank(binding);
  EXPECT_EQ(std::getenv(queues), nullptr);
  ScopedVariable rank("RANK", "0"), size("WORLD_SIZE", "2"), local("LOCAL_RANK", "0");
  ScopedVariable id("TORCHELASTIC_RUN_ID", "a");
  runtime::gpu::GpuInfo::ofThisRank(binding);
  EXPECT_STREQ(std::getenv(queues), "32");
}

TEST(Torchrun, NodesMeetWhateverTheirCountsOfRestarts) {
  ScopedVariable rank("RANK", "1"), size("WORLD_SIZE", "2"), local("LOCAL_RANK", "0");
  auto keyWith = [](const char *job, const char *restarts) {
    ScopedVariable id("TORCHELASTIC_RUN_ID", job), count("TORCHELASTIC_RESTART_COUNT", restarts);
    return runtime::detectLauncher().value().jobKey;
  };
  EXPECT_EQ(keyWith("a", "0"), keyWith("a", "1"));
  EXPECT_NE(keyWith("a", "0"), keyWith("b", "0"));
}

TEST_F(CudaDevice, FindsLibrariesWherePipPutsThem) {
  namespace fs = std::filesystem;
  using runtime::gpu::Library;
  TemporaryFolder folder;
  std::optional<std::string> python = findProgram("python3");
  ASSERT_TRUE(python);
  ASSERT_EQ(runCommand({*python, "-m", "venv", "--without-pip", folder / "env"}).status, 0);
  fs::path packages = fs::directory_iterator(folder / "env/lib")->path() / "site-packages/nvidia";
  program.addSine(1);
  const std::vector<uint8_t> &code = program.artifact.modules[0]->code;
  for (const char *file : {"cu13/lib/liba.so.13", "nccl/lib/libb.so.2", "cudnn/lib/libc.so.9"}) {
    fs::create_directories((packages / file).parent_path());
    std::ofstream(packages / file) << std::string(code.begin(), code.end());
  }
  for (auto &setting : program.artifact.target->settings)
    if (setting->key == "collectives.files")
      setting->values = {"libb.so.2"};
  runtime::gpu::Binding binding(*program.pack().target());
  auto stampOf = [&](const char *name) { return Library(binding, name, "it").stamp(); };
  EXPECT_THROW(stampOf("liba.so.13"), runtime::gpu::Absent);
  {
    ScopedVariable active("VIRTUAL_ENV", (folder / "env").c_str());
    std::string stamp = stampOf("liba.so.13");
    EXPECT_THAT(stamp, HasSubstr("nvidia/cu13/lib"));
    EXPECT_THAT(Library(binding, "collectives").stamp(), HasSubstr("nvidia/nccl/lib"));
    EXPECT_THAT([&] { stampOf("libd.so.1"); },
                testing::ThrowsMessage<InputError>(HasSubstr("env/bin/python")));
    std::ofstream(packages / "cu13/lib/liba.so.13", std::ios::app) << "updated";
    EXPECT_NE(stampOf("liba.so.13"), stamp);
  }
  {
    // The system's copy is too old, as its file's name shows.
    fs::create_directories(folder / "sdk/lib64");
    fs::copy_file(packages / "cudnn/lib/libc.so.9", folder / "sdk/lib64/libc.so.9.14.0");
    fs::create_symlink("libc.so.9.14.0", folder / "sdk/lib64/libc.so.9");
    runtime::gpu::Binding sdk(
        "x", {{"sdk.folders", {folder / "sdk"}}, {"sdk.python_package", {"nvidia"}}});
    auto stampFrom = [&](const char *oldest) {
      return Library(sdk, "libc.so.9", "it", oldest).stamp();
    };
    EXPECT_THAT([&] { stampFrom("9.15.1"); },
                testing::ThrowsMessage<InputError>(HasSubstr("is version 9.14.0")));
    ScopedVariable active("VIRTUAL_ENV", (folder / "env").c_str());
    EXPECT_THAT(stampFrom("9.15.1"), HasSubstr("nvidia/cudnn/lib"));
    EXPECT_THAT(stampFrom("9.9.0"), HasSubstr("sdk/lib64"));
  }
  std::string path = std::getenv("PATH");
  setenv("PATH", (folder / "env/bin").c_str(), 1);
  EXPECT_NO_THROW(stampOf("libc.so.9"));
  setenv("PATH", path.c_str(), 1);
}

TEST(CudaLibrary, SaysWhatItLookedFor) {
  ScopedVariable home("SDK_HOME", "/nowhere");
  runtime::gpu::Binding sdk("x", {{"sdk.variables", {"SDK_HOME"}}});
  using runtime::gpu::Library;
  EXPECT_THAT([&] { Library(sdk, "libabsent.so.1", "Absent 1"); },
              testing::ThrowsMessage<InputError>(AllOf(HasSubstr("libabsent.so.1"),
                                                       HasSubstr("/nowhere/lib64"),
                                                       HasSubstr("cannot open Absent 1"))));
  EXPECT_THAT([&] { Library(sdk, "libcuda.so.1", "the driver").named("cuAbsent"); },
              testing::ThrowsMessage<InputError>(HasSubstr("lacks the function cuAbsent")));
}

} // namespace
} // namespace lfc::test
