#pragma once

#include "runtime/device/gpu/base/Gpu.h"

namespace lfc::runtime::gpu {

/// Grouped products by CUTLASS's kernels, which are part of this program. It must outlive the
/// commands that it prepares, and their graphs.
class Cutlass {
public:
  virtual ~Cutlass() = default;

  /// Throws InputError for a product that the kernels cannot take.
  virtual Enqueue prepare(const schema::GroupedGemm &gemm) = 0;
};

/// With `besideCollectives`, other kernels may hold some of the multiprocessors.
std::unique_ptr<Cutlass> openCutlass(const Gpu &gpu, bool besideCollectives);

} // namespace lfc::runtime::gpu
