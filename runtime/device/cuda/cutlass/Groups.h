// CUTLASS takes a grouped product as a table of plain ones, in device memory. A small kernel fills
// that table from the offsets before each product, so the host never reads them.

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

struct ProductExtents {
  int32_t m, n, k;
};

/// Arrays with an entry for each group. A stride counts the elements between rows as they are
/// stored.
struct GroupTable {
  ProductExtents *extents;
  void **a, **b, **c;
  /// For FP8 alone.
  void **aScales, **bScales;
  int64_t *aStrides, *bStrides, *cStrides;
};

/// A `schema::GroupedGemm`, by device addresses.
struct GroupedProduct {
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

LFC_ON_DEVICE inline void describeGroup(const GroupedProduct &product, int32_t group) {
  auto rowAt = [&](int32_t offset, int32_t least) {
    return offset < least ? least : offset > product.rows ? product.rows : offset;
  };
  int32_t begin = rowAt(product.offsets[group], 0);
  int32_t count = rowAt(product.offsets[group + 1], begin) - begin;
  int64_t aColumns = product.aColumns, cColumns = product.cColumns;
  int64_t matrix = group * aColumns * cColumns;

  const GroupTable &table = product.table;
  bool isScaled = product.form == GroupedForm::ScaledRows;
  auto element = [&](void *operand, int64_t index) -> void * {
    return static_cast<char *>(operand) + index * (isScaled ? 1 : 2);
  };
  table.aStrides[group] = aColumns;
  table.bStrides[group] =
      isScaled || product.form == GroupedForm::RowsTransposed ? aColumns : cColumns;
  table.cStrides[group] = cColumns;
  table.a[group] = element(product.a, begin * aColumns);
  if (isScaled) {
    table.aScales[group] = product.aScales + begin * aColumns / scaledColumns;
    table.bScales[group] = product.bScales + matrix / scaledColumns / scaledColumns;
  }
  if (product.form != GroupedForm::SumsOfRows) {
    table.extents[group] = {count, product.cColumns, product.aColumns};
    table.b[group] = element(product.b, matrix);
    table.c[group] = static_cast<uint16_t *>(product.c) + begin * cColumns;
    return;
  }
  table.extents[group] = {product.aColumns, product.cColumns, count};
  table.b[group] = element(product.b, begin * cColumns);
  table.c[group] = static_cast<float *>(product.c) + matrix;
  if (count == 0) {
    // CUTLASS does not promise to sum over nothing. So this sums one row of zeros, or has no tiles.
    table.extents[group] = {product.accumulate ? 0 : product.aColumns, product.cColumns, 1};
    table.a[group] = table.b[group] = product.zeros;
  }
}

/// One thread's part of the kernel `describeGroups`, which is a single block.
LFC_ON_DEVICE inline void describeShare(const GroupedProduct &product, int32_t thread,
                                        int32_t threads) {
  for (int32_t group = thread; group < product.groups; group += threads)
    describeGroup(product, group);
  if (product.form == GroupedForm::SumsOfRows)
    for (int32_t at = thread; at < product.aColumns + product.cColumns; at += threads)
      product.zeros[at] = 0;
}

#ifdef __CUDA_ARCH__
extern "C" __global__ void describeGroups(GroupedProduct product) {
  describeShare(product, threadIdx.x, blockDim.x);
}
#endif

/// How the kernels of Sm80.cu are launched. Their one argument is a `GroupedProduct`.
constexpr unsigned sm80Threads = 256, sm80SharedBytes = 97 << 10;

} // namespace lfc::runtime::gpu
