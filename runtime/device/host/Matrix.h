#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/device/host/vector/VectorRoutines.h"

namespace lfc::runtime::host {

/// The rows of a view along its dimension `rowAxis`.
inline Matrix matrixOf(const schema::View &view, std::byte *arena, int rowAxis = 0) {
  return {arena + view.offset(), view.strides()->Get(rowAxis),
          view.type() == schema::ElementType::BF16};
}

inline Matrix matrixOf(float *data, int64_t stride) {
  return {reinterpret_cast<std::byte *>(data), stride, false};
}

inline int64_t elementBytes(const Matrix &matrix) { return matrix.isBf16 ? 2 : 4; }

/// The part of a matrix that starts at this element.
inline Matrix from(Matrix matrix, int64_t row, int64_t column) {
  matrix.data += (row * matrix.stride + column) * elementBytes(matrix);
  return matrix;
}

inline float *floatsOf(const Matrix &matrix) { return reinterpret_cast<float *>(matrix.data); }

/// The block in f32: itself, or a copy in `scratch` with rows `scratchStride` apart.
inline Matrix widened(const VectorRoutines &routines, Matrix block, int64_t rows, int64_t columns,
                      float *scratch, int64_t scratchStride) {
  if (!block.isBf16)
    return block;
  Matrix copy = matrixOf(scratch, scratchStride);
  routines.copy(block, copy, rows, columns);
  return copy;
}

} // namespace lfc::runtime::host
