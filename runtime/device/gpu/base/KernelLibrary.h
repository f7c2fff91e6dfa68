#pragma once

#include "runtime/device/gpu/base/Tuner.h"

namespace lfc::runtime::gpu {

/// Matrix products by a library. It must outlive the commands that it prepares, and their graphs.
class Products {
public:
  virtual ~Products() = default;

  /// Throws InputError if the library cannot do it.
  virtual Enqueue prepare(const schema::Gemm &gemm) = 0;
};

/// Any BLAS in the manner of cuBLAS, bound by the target's description.
std::unique_ptr<Products> openBlas(const Gpu &gpu);
std::unique_ptr<Products> openCublasLt(const Gpu &gpu, Tuner &tuner);

} // namespace lfc::runtime::gpu
