#pragma once

#include "test/device/Program.h"
#include "test/device/mock/MockGpu.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <utility>

namespace lfc::test {

/// A program for a fresh mock GPU, which must get back all that it hands out.
class CudaTest : public testing::Test {
protected:
  CudaTest() {
    mock::gpu = {};
    program.aimAt("cuda:sm_90");
  }
  void TearDown() override {
    std::filesystem::remove_all(cache);
    EXPECT_EQ(mock::gpu.liveHandles, 0);
  }

  /// Launches are counted from the end of the load.
  std::unique_ptr<runtime::Device> open() {
    auto device = runtime::openDevice(program.pack(), runtime::soleJob());
    launchesAtLoad = std::exchange(mock::gpu.eagerLaunches, 0);
    return device;
  }

  /// Turns the first load's check of the libraries on, as it is for users.
  static void checkLibraries() { unsetenv("LFC_CHECK_LIBRARIES"); }

  Program program{8};
  std::string cache = testing::TempDir() + "lfc-cache-" + std::to_string(getpid());
  ScopedVariable cacheVariable{"LFC_CACHE", cache.c_str()};
  ScopedVariable checkVariable{"LFC_CHECK_LIBRARIES", "0"};
  int launchesAtLoad = 0;
};

} // namespace lfc::test
