#pragma once

#include "codegen/gpu/KernelBuilder.h"

namespace lfc::codegen {

/// Sums a count over a block's threads: by shuffles within a warp, then through shared memory.
class PrefixSum {
public:
  PrefixSum(KernelBuilder &kernel, const GpuDescription &gpu);

  struct Sums {
    Expr before; ///< over the threads before this one
    Expr total;
  };

  /// The block calls this together. It holds one barrier, and needs another before the next call.
  /// `count` is an index, and its total fits 32 bits.
  Sums operator()(Expr count);

private:
  KernelBuilder &kernel;
  int64_t warpWidth, warps;
  mlir::Value warpTotals;
};

} // namespace lfc::codegen
