#include "test/gpu/Harness.h"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <filesystem>

namespace lfc::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

/// Each thread of 6 x 256 ends with its own input, plus that of the thread half a warp from the one
/// at the block's other end.
void checkCooperation(int warpWidth) {
  Kernels kernels({.warpWidth = warpWidth});
  kernels.add("exchange", 6, 256,
              "(%data: memref<1536xf32>, %unused: memref<1xi32>)"
              "workgroup(%shared: memref<256xf32, #gpu.address_space<workgroup>>)",
              "%width = arith.constant " + std::to_string(warpWidth) + R"( : i32
    %two = arith.constant 2 : i32
    %half = arith.divui %width, %two : i32
    %last = arith.constant 255 : index
    %private = memref.alloca() : memref<256xf32>
    %own = memref.load %data[%id] : memref<1536xf32>
    memref.store %own, %private[%thread] : memref<256xf32>
    %across, %valid = gpu.shuffle xor %own, %half, %width : f32
    memref.store %across, %shared[%thread] : memref<256xf32, #gpu.address_space<workgroup>>
    gpu.barrier
    %mirror = arith.subi %last, %thread : index
    %far = memref.load %shared[%mirror] : memref<256xf32, #gpu.address_space<workgroup>>
    %kept = memref.load %private[%thread] : memref<256xf32>
    %sum = arith.addf %far, %kept : f32
    memref.store %sum, %data[%id] : memref<1536xf32>)");
  Tensor data = Tensor::random(Element::F32, {1536}, 0, 1);
  std::vector<double> expected(1536);
  for (int id = 0; id < 1536; ++id)
    expected[id] = static_cast<float>(data.get(id) + data.get(id ^ 255 ^ (warpWidth / 2)));
  kernels.run("exchange", {data.data(), nullptr});
  expectClose(data, expected, 0, "data");
}

TEST(Emulation, ThreadsCooperateAtEachWarpWidth) {
  for (int warpWidth : {32, 64, 128})
    checkCooperation(warpWidth);
}

TEST(Emulation, ThreadsCooperateOnPortableFibers) {
  TemporaryFile wrapper("sh",
                        "#!/bin/sh\nexec '" LFC_HOST_COMPILER "' -DLFC_PORTABLE_FIBERS \"$@\"\n");
  std::filesystem::permissions(wrapper.path, std::filesystem::perms::owner_all);
  ScopedVariable compiler("LFC_CXX", wrapper.path);
  checkCooperation(32);
}

TEST(Emulation, AMissingBarrierShows) {
  Kernels kernels;
  kernels.add(
      "race", 4, 2,
      "(%out: memref<8xf32>) workgroup(%shared: memref<2xf32, #gpu.address_space<workgroup>>)",
      R"(
    %first = arith.constant 0 : index
    %one = arith.constant 1.0 : f32
    memref.store %one, %shared[%thread] : memref<2xf32, #gpu.address_space<workgroup>>
    %seen = memref.load %shared[%first] : memref<2xf32, #gpu.address_space<workgroup>>
    memref.store %seen, %out[%id] : memref<8xf32>)");
  std::array<float, 8> out{};
  kernels.run("race", {out.data()});
  auto nan = testing::IsNan();
  EXPECT_THAT(out, testing::ElementsAre(1, 1, 1, nan, 1, 1, 1, nan));
}

TEST(EmulationDeathTest, AbortsWhereAGpuWouldFaultOrHang) {
  Kernels kernels;
  auto add = [&](const char *name, int threads, const std::string &body) {
    kernels.add(name, 1, threads, "(%data: memref<64xf32>)", R"(
      %lanes = arith.constant 32 : i32
      %mask = arith.constant 16 : i32
      %warp = arith.constant 32 : index
      %few = arith.constant 3 : index
      %zero = arith.constant 0.0 : f32
      %zeros = arith.constant dense<0.0> : vector<4xf32>
      %inFirstWarp = arith.cmpi ult, %thread, %warp : index
      %amongFew = arith.cmpi ult, %thread, %few : index
      )" + body);
  };
  add("overrun", 65, "memref.store %zero, %data[%id] : memref<64xf32>");
  add("straddle", 62, "vector.store %zeros, %data[%id] : memref<64xf32>, vector<4xf32>");
  add("misaligned", 2,
      "vector.store %zeros, %data[%id] {alignment = 16} : memref<64xf32>, vector<4xf32>");
  add("skipped", 64, "scf.if %inFirstWarp { gpu.barrier }");
  add("different", 32, "scf.if %amongFew { gpu.barrier } else { gpu.barrier }");
  add("lonely", 32, "scf.if %amongFew { %x, %valid = gpu.shuffle xor %zero, %mask, %lanes : f32 }");
  add("partial", 40, "%x, %valid = gpu.shuffle xor %zero, %mask, %lanes : f32");
  kernels.load();

  alignas(16) std::array<float, 64> data{};
  auto run = [&](const char *name) { kernels.run(name, {data.data()}); };
  EXPECT_DEATH(run("overrun"), "overrun, block 0, thread 64: out-of-bounds .* index 64 of 64");
  EXPECT_DEATH(run("straddle"), "out-of-bounds access to 4 elements at index 61 of 64");
  EXPECT_DEATH(run("misaligned"), "misaligned access at index 1, which needs 16 bytes");
  EXPECT_DEATH(run("skipped"),
               "thread 32: divergence: it has finished, while thread 0 waits at a barrier");
  EXPECT_DEATH(run("different"), "thread 3: divergence: it waits at a barrier");
  EXPECT_DEATH(run("lonely"), "thread 3: divergence: .* thread 0 waits at a shuffle");
  EXPECT_DEATH(run("partial"), "a shuffle reads lane 16 of a warp of 8");
}

TEST(Emulation, ReportsAMissingOrFailingCompiler) {
  Kernels kernels;
  kernels.add("empty", 1, 1, "()", "");
  ScopedVariable missing("LFC_CXX", "/nowhere/c++");
  EXPECT_THAT([&] { kernels.load(); },
              ThrowsMessage<std::runtime_error>(HasSubstr("no /nowhere/c++; set LFC_CXX")));
  ScopedVariable failing("LFC_CXX", "false");
  EXPECT_THAT([&] { kernels.load(); },
              ThrowsMessage<std::runtime_error>(HasSubstr("did not compile the emulated kernels")));
}

} // namespace
} // namespace lfc::test
