// CUTLASS's grouped matmuls by TMA and wgmma, which only sm_90 has.

#pragma once

#include "runtime/device/cuda/cutlass/Groups.h"

// These are the parts for sm_90 alone: CUTLASS's umbrella headers take far longer to compile.
// clang-format off
#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/builders/sm90_gmma_builder.inl>
#include <cutlass/gemm/collective/fp8_accumulation.hpp>
#include <cutlass/gemm/collective/sm90_mma_array_tma_gmma_ss_warpspecialized.hpp>
#include <cutlass/gemm/collective/sm90_mma_array_tma_gmma_ss_warpspecialized_fp8_blockwise_scaling.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_array_tma_warpspecialized_cooperative.hpp>
// clang-format on

namespace lfc::runtime::gpu::sm90 {

using Bf16 = cutlass::bfloat16_t;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

/// What a matmul's operands are, and how they are multiplied.
template <typename OwnLayoutA, typename OwnLayoutB>
struct InBf16 {
  using Element = Bf16;
  using LayoutA = OwnLayoutA *;
  using LayoutB = OwnLayoutB *;
  using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
};

/// A tile is narrower, since each block's sums are kept apart until they have been scaled.
struct InFp8 {
  using Scales =
      cutlass::detail::Sm90BlockwiseScaleConfig<1, scaledColumns, scaledColumns,
                                                cute::GMMA::Major::K, cute::GMMA::Major::K>;
  using Element = cutlass::float_e4m3_t;
  using LayoutA = cute::tuple<RowMajor *, decltype(Scales::deduce_layoutSFA()) *>;
  using LayoutB = cute::tuple<ColumnMajor *, decltype(Scales::deduce_layoutSFB()) *>;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_128>;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8Blockwise;
};

/// Two blocks share a tile of one operand. They lie side by side where a group's count of rows is
/// data, so that neither is idle in a small group.
using Stacked = cute::Shape<cute::_2, cute::_1, cute::_1>;
using SideBySide = cute::Shape<cute::_1, cute::_2, cute::_1>;

/// `Addend` is c's type where it may be added to the matmul, and void where it never is.
template <typename Operands, typename Result, typename Addend, typename Cluster = SideBySide>
struct Configuration {
  using Element = typename Operands::Element;
  using Tile = typename Operands::Tile;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Addend, RowMajor *,
      16 / sizeof(Result), Result, RowMajor *, 16 / sizeof(Result),
      cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative,
      cutlass::epilogue::fusion::LinearCombination<Result, float>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, typename Operands::LayoutA,
      16 / sizeof(Element), Element, typename Operands::LayoutB, 16 / sizeof(Element), float, Tile,
      Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Operands::Schedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>, Mainloop, Epilogue>;
  static_assert(Kernel::SharedStorageSize <=
                cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);
};

using Rows = Configuration<InBf16<RowMajor, RowMajor>, Bf16, Bf16>::Kernel;
using RowsTransposed = Configuration<InBf16<RowMajor, ColumnMajor>, Bf16, Bf16>::Kernel;
using SumsOfRows = Configuration<InBf16<ColumnMajor, RowMajor>, float, float, Stacked>::Kernel;
using ScaledRows = Configuration<InFp8, Bf16, void>::Kernel;

} // namespace lfc::runtime::gpu::sm90
