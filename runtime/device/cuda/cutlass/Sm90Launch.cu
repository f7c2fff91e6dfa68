// The arguments of sm_90's kernels hold TMA descriptors, which only the host can make.

#include "runtime/device/cuda/cutlass/Launch.h"
#include "runtime/device/gpu/base/Driver.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace lfc::runtime::gpu {
namespace {

/// CUTLASS's call has no place for it.
thread_local const Driver *driverInUse = nullptr;

CUresult encodeTensorMap(auto... arguments) {
  decltype(&cuTensorMapEncodeTiled) encode = driverInUse->library.named("cuTensorMapEncodeTiled");
  driverInUse->check(encode(arguments...), "describe a grouped matmul's matrix");
  return CUDA_SUCCESS;
}

} // namespace
} // namespace lfc::runtime::gpu

// CUTLASS chooses its features by these, which only nvcc defines.
#define __CUDACC_VER_MAJOR__ (CUDA_VERSION / 1000)
#define __CUDACC_VER_MINOR__ (CUDA_VERSION % 1000 / 10)

// CUTLASS would link NVIDIA's libraries. It gets the driver that lfc opened, and has no need of the
// runtime, from which it would only learn the count of multiprocessors.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#define cuTensorMapEncodeTiled(...) lfc::runtime::gpu::encodeTensorMap(__VA_ARGS__)
#define cudaGetDevice(...) cudaErrorNotSupported
#define cudaDeviceGetAttribute(...) cudaErrorNotSupported

#include "runtime/device/cuda/cutlass/Sm90Kernels.h"

namespace lfc::runtime::gpu {
namespace {

static_assert(std::is_same_v<cute::TmaDescriptor, CUtensorMap>,
              "without nvcc's version macros, CUTLASS leaves the descriptors empty");

/// Points one of CUTLASS's arrays at the table's, whose entries are laid out the same.
template <typename Own, typename Entry>
void pointAt(Own *&array, Entry *entries) {
  static_assert(sizeof(Own) == sizeof(Entry));
  array = static_cast<Own *>(static_cast<void *>(entries));
}

template <typename Kernel>
KernelLaunch launchOf(const GroupedMatmul &matmul, void *scratch, int multiprocessors) {
  const GroupTable &table = matmul.table;
  typename Kernel::Arguments arguments{.mode = cutlass::gemm::GemmUniversalMode::kGrouped};
  arguments.problem_shape.num_groups = matmul.groups;
  pointAt(arguments.problem_shape.problem_shapes, table.extents);
  pointAt(arguments.mainloop.ptr_A, table.a);
  pointAt(arguments.mainloop.dA, table.aStrides);
  pointAt(arguments.mainloop.ptr_B, table.b);
  pointAt(arguments.mainloop.dB, table.bStrides);
  // The kernel works each group's layout of scales out from its extents.
  if constexpr (std::is_same_v<Kernel, sm90::ScaledRows>) {
    pointAt(arguments.mainloop.ptr_SFA, table.aScales);
    pointAt(arguments.mainloop.ptr_SFB, table.bScales);
  }
  pointAt(arguments.epilogue.ptr_D, table.c);
  pointAt(arguments.epilogue.dD, table.cStrides);
  arguments.epilogue.thread.alpha = 1;
  if constexpr (!std::is_void_v<typename Kernel::ElementC>) {
    pointAt(arguments.epilogue.ptr_C, table.c);
    pointAt(arguments.epilogue.dC, table.cStrides);
    arguments.epilogue.thread.beta = matmul.accumulate ? 1 : 0;
  }
  arguments.hw_info.sm_count = multiprocessors;

  typename Kernel::Params parameters = Kernel::to_underlying_arguments(arguments, scratch);
  dim3 grid = Kernel::get_grid_shape(parameters);
  return {grid.x,
          Kernel::MaxThreadsPerBlock,
          Kernel::SharedStorageSize,
          bytesOf(parameters),
          Kernel::get_workspace_size(arguments),
          grid.y};
}

} // namespace

KernelLaunch sm90Launch(const Driver &driver, const GroupedMatmul &matmul, void *scratch,
                        int multiprocessors) {
  driverInUse = &driver;
  auto launch = matmul.form == GroupedForm::Rows             ? launchOf<sm90::Rows>
                : matmul.form == GroupedForm::RowsTransposed ? launchOf<sm90::RowsTransposed>
                : matmul.form == GroupedForm::ScaledRows     ? launchOf<sm90::ScaledRows>
                                                             : launchOf<sm90::SumsOfRows>;
  return launch(matmul, scratch, multiprocessors);
}

} // namespace lfc::runtime::gpu
