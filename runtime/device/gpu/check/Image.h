#pragma once

#include "runtime/artifact/Tables.h"

#include <functional>
#include <vector>

namespace lfc::runtime::gpu {

/// A small arena's contents, on the host.
using Image = std::vector<std::byte>;

int64_t elementCountOf(const schema::ViewT &view);
/// The arena offset after its last element.
uint64_t endOf(const schema::ViewT &view);
/// The same elements in the same order, with as few axes as their strides allow. The last is dense.
schema::ViewT withAxesMerged(const schema::ViewT &view);

/// Gives the arena offset of each innermost row, in row-major order.
void forEachRow(const schema::ViewT &view, const std::function<void(uint64_t)> &take);

/// An f32 or bf16 tensor's elements, in row-major order.
std::vector<float> readTensor(const Image &image, const schema::ViewT &view);
void writeTensor(Image &image, const schema::ViewT &view, std::vector<float> values);

/// Runs the task's library calls by the host device's routines.
Image computeOnHost(const schema::TaskT &task, Image image);

} // namespace lfc::runtime::gpu
