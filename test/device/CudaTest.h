#pragma once

#include "test/device/Program.h"
#include "test/device/mock/MockGpu.h"

#include <gmock/gmock.h>

namespace lfc::test {

/// A program for a fresh mock GPU, which must get back all that it hands out.
class CudaTest : public testing::Test {
protected:
  CudaTest() {
    mock::gpu = {};
    program.artifact.target->device = schema::DeviceKind::Cuda;
    program.artifact.target->architecture = "sm_90";
  }
  void TearDown() override { EXPECT_EQ(mock::gpu.liveHandles, 0); }

  std::unique_ptr<runtime::Device> open() {
    return runtime::openDevice(program.pack(), runtime::soleJob());
  }

  Program program{8};
};

} // namespace lfc::test
