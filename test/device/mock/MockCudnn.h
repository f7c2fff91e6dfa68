// What the interpreting cuDNN and the deviceless one share.

#pragma once

#include "runtime/device/cuda/CudnnKernels.h"
#include "test/device/mock/MockGpu.h"

#include <set>
#include <stdexcept>

namespace lfc::test::mock {

struct MockCudnn {
  /// Of the interpreting one: the engines whose backward kernels are sm_80's and not sm_90's.
  std::set<int64_t> olderBackwardEngines;
  /// Of the deviceless one: whether it compiles plans, and the names of their kernels.
  bool compiles = false;
  std::vector<std::string> compiled;
};
extern MockCudnn cudnn;

/// Our own kernel's code runs on the CPU, with the last thread first.
template <typename Kernel>
void addCudnnKernel() {
  gpu.standIns[Kernel::name] = [](LaunchSize size, const void *argument) {
    if (Kernel::phases > 1 && size.blocks != 1)
      throw std::logic_error("blocks cannot wait for each other");
    return [size, kernel = *static_cast<const Kernel *>(argument)] {
      int64_t threads = int64_t{size.blocks} * size.threads;
      for (int phase = 0; phase < Kernel::phases; ++phase)
        for (int64_t thread = threads; thread-- > 0;)
          kernel.run({phase, thread, threads});
    };
  };
}

inline void addCudnnKernels() {
  using namespace runtime::gpu;
  addCudnnKernel<ListSamples>();
  addCudnnKernel<MaskSamples>();
  addCudnnKernel<MeasureCache>();
  addCudnnKernel<FindSlopes>();
  addCudnnKernel<CopyVectors>();
}

} // namespace lfc::test::mock
