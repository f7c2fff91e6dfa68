// What makes the CUDA device fast: tuning, FP8, copies beside kernels, and a host that runs ahead.

#include "runtime/artifact/Tables.h"
#include "runtime/device/gpu/Libraries.h"
#include "runtime/device/gpu/Task.h"
#include "runtime/device/host/HostDevice.h"
#include "runtime/device/host/Machine.h"
#include "test/device/CudaTest.h"
#include "test/device/Reference.h"

#include <cmath>
#include <cstring>
#include <fstream>

namespace lfc::test {
namespace {

using enum ElementType;
using mock::gpu;
using CudaSpeed = CudaTest;

TEST_F(CudaSpeed, TakesTheFastestAlgorithmAndRemembersIt) {
  program.addGemm({4, 4, 4});
  gpu.algorithmSeconds = {5, 3, 2.99, 4};
  auto device = open();
  EXPECT_EQ(gpu.lastAlgorithm, 1) << "a gain within the noise counts for nothing";
  Memory arena(program.memory.size(), std::byte{1});
  device->download(0, arena);
  EXPECT_TRUE(arena == Memory(arena.size())) << "timing left its numbers behind";

  gpu.algorithmSeconds = {5, 3, 1, 4};
  open();
  EXPECT_EQ(gpu.lastAlgorithm, 1);
  EXPECT_EQ(launchesAtLoad, 1) << "it is not timed, but runs once before it is captured";

  for (const auto &entry : std::filesystem::directory_iterator(cache + "/tuning"))
    std::ofstream(entry.path()) << "damaged";
  open();
  EXPECT_EQ(gpu.lastAlgorithm, 2);
  program.artifact.deterministic = true;
  open();
  EXPECT_EQ(gpu.lastAlgorithm, 0);
  EXPECT_EQ(launchesAtLoad, 1);
}

TEST_F(CudaSpeed, EachSizeOfAnExtentRunsOnceAndIsThenAGraph) {
  for (bool sumsRows : {false, true}) {
    Program own;
    own.aimAt("cuda:sm_90");
    schema::GemmT &gemm =
        own.addGemm({.m = 8, .n = 4, .k = 8, .transposeA = sumsRows, .accumulate = true});
    own.followExtent(4);
    auto device = runtime::openDevice(own.pack(), runtime::soleJob());
    gpu.eagerLaunches = gpu.graphLaunches = 0;
    for (uint32_t size : {1, 3, 1, 0, 3}) {
      device->setExtents(std::span(&size, 1), 0);
      Memory found = own.run(*device), expected = own.memory;
      gemm.a->shape[0] = (sumsRows ? gemm.b : gemm.c)->shape[0] = 2 * int64_t{size};
      if (size == 0) {
        EXPECT_EQ(found, expected);
        continue;
      }
      referenceGemm(expected, gemm);
      expectMatch(found, expected, {gemm.c.get()}, 2e-6);
    }
    EXPECT_EQ(gpu.eagerLaunches, 2);
    EXPECT_EQ(gpu.graphLaunches, 2);
  }
}

TEST_F(CudaSpeed, PassesOverAlgorithmsThatDropTheEndOfASum) {
  program.addGemm({4, 4, 50});
  gpu.algorithmSeconds = {1, 3, 2};
  gpu.algorithmParts = {{0, 3}, {2, 4}};
  open();
  EXPECT_EQ(gpu.lastAlgorithm, 2) << "parts of 12 and more are sound, and 16 with a remainder not";
}

TEST_F(CudaSpeed, AsksForWholeSumsIfEverySplitDropsItsEnd) {
  const schema::GemmT &gemm = program.addGemm({4, 4, 50});
  gpu.algorithmParts = {{0, 3}};
  Memory expected = program.memory;
  referenceGemm(expected, gemm);
  expectMatch(program.run(*open()), expected, {gemm.c.get()}, 2e-6);
}

TEST_F(CudaSpeed, ACacheThatCannotBeWrittenOnlyWarns) {
  program.addGemm({4, 4, 4});
  gpu.algorithmSeconds = {2, 1};
  std::ofstream(cache) << "no folder";
  testing::internal::CaptureStderr();
  open();
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("set LFC_CACHE"));
  EXPECT_EQ(gpu.lastAlgorithm, 1);
}

// The mock reads scales as cuBLASLt documents them, and the host as the schema does.
TEST_F(CudaSpeed, Fp8MatmulsMatchTheHosts) {
  std::minstd_rand random(1); // NOLINT(bugprone-random-generator-seed)
  auto someScales = [&] {
    schema::Range range = program.reserve(4096);
    for (uint64_t at = 0; at < range.bytes(); at += sizeof(float)) {
      float scale = std::ldexp(1.F, static_cast<int>(random() % 7) - 12);
      std::memcpy(&program.memory[range.offset() + at], &scale, sizeof scale);
    }
    return std::make_unique<schema::Range>(range);
  };
  std::vector<const schema::ViewT *> results;
  for (schema::Scaling scaling : schema::EnumValuesScaling()) {
    schema::GemmT &gemm = program.addGemm({16, 144, 160, false, true, false, true});
    for (schema::ViewT *view : {gemm.a.get(), gemm.b.get()}) {
      view->type = E4M3;
      view->strides[0] = 176;
      for (int64_t at = 0; at < view->shape[0] * view->strides[0]; ++at)
        program.memory[view->offset + at] = std::byte(random() & 0xF7);
    }
    gemm.scales = std::make_unique<schema::ScalesT>();
    gemm.scales->a = someScales();
    gemm.scales->b = someScales();
    gemm.scales->scaling = scaling;
    results.push_back(gemm.c.get());
  }
  Memory found = program.run(*open());
  program.artifact.target = std::move(Program().artifact.target);
  const auto &routines = *runtime::host::supportedRoutines().front();
  expectMatch(found, program.run(*runtime::host::openHostDevice(program.pack(), routines, 1)),
              results, 1e-5);
}

TEST_F(CudaSpeed, CopiesAreOrderedWithKernelsInOneGraph) {
  constexpr int64_t items = 64, bytes = items * sizeof(float);
  auto &commands = program.artifact.programs[0]->tasks[0]->commands;
  auto add = [&](auto operation) {
    commands.emplace_back(std::make_unique<schema::CommandT>())
        ->operation.Set(std::move(operation));
  };
  auto copy = [&](uint64_t source, uint64_t target) {
    add(schema::CopyT());
    commands.back()->operation.AsCopy()->source = std::make_unique<schema::Range>(source, bytes);
    commands.back()->operation.AsCopy()->target = std::make_unique<schema::Range>(target, bytes);
    add(schema::WaitT{{}, static_cast<uint32_t>(commands.size() - 1)});
  };
  auto [x, y] = program.addSine(items);
  auto kernel = std::move(commands.back());
  commands.clear();
  copy(schema::hostBase, x.offset);
  commands.push_back(std::move(kernel));
  copy(y.offset, schema::hostBase + bytes);
  program.artifact.programs[0]->host_bytes = 2 * bytes;

  auto device = open();
  std::vector<float> values(items, 2);
  device->upload(schema::hostBase, std::as_bytes(std::span(values)));
  device->invoke({});
  device->download(schema::hostBase + bytes, std::as_writable_bytes(std::span(values)));
  EXPECT_THAT(values, testing::Each(std::sin(2.F)));
  EXPECT_EQ(gpu.graphLaunches, 1);

  program.artifact.programs[0]->host_bytes = uint64_t{1} << 50;
  device.reset();
  EXPECT_THAT(refusal(program.pack()), testing::HasSubstr("offloading needs 1048576.00 GiB"));
}

TEST_F(CudaSpeed, OutputsDoNotWaitForTheNextStep) {
  program.addGemm({1, 1, 1});
  auto [x, y] = program.addSine(1);
  gpu.algorithmSeconds = {1};
  auto device = open();
  gpu.clock = 0;
  float value = 1;
  device->upload(x.offset, std::as_bytes(std::span(&value, 1)));
  device->invoke({});
  device->readOutputs({&y.offset, 1}, {&value, 1}, [&] { device->invoke({}); });
  EXPECT_EQ(value, std::sin(1.F));
  EXPECT_EQ(gpu.graphLaunches, 2);
  EXPECT_EQ(gpu.clock, 1);
}

TEST_F(CudaSpeed, MeasuresEachCommand) {
  program.addSine(1);
  program.addGemm({4, 4, 4});
  gpu.algorithmSeconds = {0.25};
  auto device = open();
  std::vector<runtime::Timing> timings = device->measure([&] {
    device->invoke({});
    device->invoke({});
  });
  ASSERT_EQ(timings.size(), 4);
  EXPECT_EQ(timings[2].seconds, 0);
  EXPECT_EQ(timings[3].command, 1);
  EXPECT_FLOAT_EQ(timings[3].start, 0.25);
  EXPECT_FLOAT_EQ(timings[3].seconds, 0.25);
}

} // namespace
} // namespace lfc::test
