// CUTLASS's grouped matmuls by mma.sync, which every chip from sm_80 on has.

#include "runtime/device/cuda/cutlass/Groups.h"

#include <cutlass/cutlass.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

namespace lfc::runtime::gpu {
namespace {

using Bf16 = cutlass::bfloat16_t;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

/// Four stages fit the 99 KiB of sm_86, sm_89 and sm_120.
template <typename LayoutA, typename LayoutB, typename Result>
using Kernel = typename cutlass::gemm::kernel::DefaultGemmGrouped<
    Bf16, LayoutA, cutlass::ComplexTransform::kNone, 8, Bf16, LayoutB,
    cutlass::ComplexTransform::kNone, 8, Result, RowMajor, float, cutlass::arch::OpClassTensorOp,
    cutlass::arch::Sm80, GemmShape<128, 256, 32>, GemmShape<64, 64, 32>, GemmShape<16, 8, 16>,
    cutlass::epilogue::thread::LinearCombination<Result, 16 / sizeof(Result), float, float>,
    cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, 4,
    cutlass::gemm::kernel::GroupScheduleMode::kDeviceOnly>::GemmKernel;

template <typename LayoutA, typename LayoutB, typename Result>
__device__ __forceinline__ void multiply(const GroupedMatmul &matmul) {
  using Own = Kernel<LayoutA, LayoutB, Result>;
  static_assert(Own::kThreadCount == sm80Threads &&
                sizeof(typename Own::SharedStorage) <= sm80SharedBytes &&
                sizeof(cutlass::gemm::GemmCoord) == sizeof(MatmulExtents));
  extern __shared__ __align__(16) char shared[];
  const GroupTable &table = matmul.table;
  auto c = reinterpret_cast<Result **>(table.c);
  typename Own::Arguments arguments(reinterpret_cast<cutlass::gemm::GemmCoord *>(table.extents),
                                    matmul.groups, gridDim.x, {1.F, matmul.accumulate ? 1.F : 0.F},
                                    reinterpret_cast<Bf16 **>(table.a),
                                    reinterpret_cast<Bf16 **>(table.b), c, c, table.aStrides,
                                    table.bStrides, table.cStrides, table.cStrides);
  Own()(typename Own::Params(arguments), *reinterpret_cast<typename Own::SharedStorage *>(shared));
}

} // namespace

#define LFC_KERNEL(name, ...)                                                                      \
  extern "C" __global__ __launch_bounds__(sm80Threads, 1) void name(GroupedMatmul matmul) {        \
    multiply<__VA_ARGS__>(matmul);                                                                 \
  }

LFC_KERNEL(groupedRows, RowMajor, RowMajor, Bf16)
LFC_KERNEL(groupedRowsTransposed, RowMajor, ColumnMajor, Bf16)
LFC_KERNEL(groupedSumsOfRows, ColumnMajor, RowMajor, float)

} // namespace lfc::runtime::gpu
