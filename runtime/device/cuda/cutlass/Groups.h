// CUTLASS takes a grouped matmul as a table of plain ones, in device memory. A small kernel fills
// that table from the offsets before each matmul, so the host never reads them.

#pragma once

#include "runtime/device/gpu/base/OnDevice.h"

#include <cstdint>

namespace lfc::runtime::gpu {

/// What a group computes. Its rows of a and of c, and its matrix, are all dense and row-major.
enum class GroupedForm : int32_t {
  Rows,           ///< c = a x b, in bf16
  RowsTransposed, ///< c = a x b^T, in bf16
  SumsOfRows,     ///< c = a^T x b [+ c], with c in f32
  ScaledRows,     ///< c = a x b^T, from FP8 with scales to bf16
};

/// The side of a block of FP8 elements, of which both a and c have whole ones in a row.
constexpr int scaledColumns = 128;

struct MatmulExtents {
  int32_t m, n, k;
};

/// Arrays with an entry for each group. A stride counts the elements between rows as they are
/// stored.
struct GroupTable {
  MatmulExtents *extents;
  void **a, **b, **c;
  /// For FP8 alone.
  void **aScales, **bScales;
  int64_t *aStrides, *bStrides, *cStrides;
};

/// A `schema::GroupedGemm`, by device addresses.
struct GroupedMatmul {
  GroupedForm form;
  bool accumulate;
  int32_t groups, rows, aColumns, cColumns;
  const int32_t *offsets;
  void *a, *b, *c;
  float *aScales, *bScales;
  GroupTable table;
  /// Room for a row of a and one of c.
  uint16_t *zeros;
};

LFC_ON_DEVICE inline void describeGroup(const GroupedMatmul &matmul, int32_t group) {
  auto rowAt = [&](int32_t offset, int32_t least) {
    return offset < least ? least : offset > matmul.rows ? matmul.rows : offset;
  };
  int32_t begin = rowAt(matmul.offsets[group], 0);
  int32_t count = rowAt(matmul.offsets[group + 1], begin) - begin;
  int64_t aColumns = matmul.aColumns, cColumns = matmul.cColumns;
  int64_t matrix = group * aColumns * cColumns;

  const GroupTable &table = matmul.table;
  bool isScaled = matmul.form == GroupedForm::ScaledRows;
  auto element = [&](void *operand, int64_t index) -> void * {
    return static_cast<char *>(operand) + index * (isScaled ? 1 : 2);
  };
  table.aStrides[group] = aColumns;
  table.bStrides[group] =
      isScaled || matmul.form == GroupedForm::RowsTransposed ? aColumns : cColumns;
  table.cStrides[group] = cColumns;
  table.a[group] = element(matmul.a, begin * aColumns);
  if (isScaled) {
    table.aScales[group] = matmul.aScales + begin * aColumns / scaledColumns;
    table.bScales[group] = matmul.bScales + matrix / scaledColumns / scaledColumns;
  }
  if (matmul.form != GroupedForm::SumsOfRows) {
    table.extents[group] = {count, matmul.cColumns, matmul.aColumns};
    table.b[group] = element(matmul.b, matrix);
    table.c[group] = static_cast<uint16_t *>(matmul.c) + begin * cColumns;
    return;
  }
  table.extents[group] = {matmul.aColumns, matmul.cColumns, count};
  table.b[group] = element(matmul.b, begin * cColumns);
  table.c[group] = static_cast<float *>(matmul.c) + matrix;
  if (count == 0) {
    // CUTLASS does not promise to sum over nothing. So this sums one row of zeros, or has no tiles.
    table.extents[group] = {matmul.accumulate ? 0 : matmul.aColumns, matmul.cColumns, 1};
    table.a[group] = table.b[group] = matmul.zeros;
  }
}

/// One thread's part of the kernel `describeGroups`, which is a single block.
LFC_ON_DEVICE inline void describeShare(const GroupedMatmul &matmul, int32_t thread,
                                        int32_t threads) {
  for (int32_t group = thread; group < matmul.groups; group += threads)
    describeGroup(matmul, group);
  if (matmul.form == GroupedForm::SumsOfRows)
    for (int32_t at = thread; at < matmul.aColumns + matmul.cColumns; at += threads)
      matmul.zeros[at] = 0;
}

#ifdef __CUDA_ARCH__
extern "C" __global__ void describeGroups(GroupedMatmul matmul) {
  describeShare(matmul, threadIdx.x, blockDim.x);
}
#endif

/// How the kernels of Sm80.cu are launched. Their one argument is a `GroupedMatmul`.
constexpr unsigned sm80Threads = 256, sm80SharedBytes = 97 << 10;

} // namespace lfc::runtime::gpu
