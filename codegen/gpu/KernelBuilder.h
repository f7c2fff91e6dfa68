// Builds a GPU's kernel from `Expr`s.

#pragma once

#include "codegen/Expr.h"
#include "codegen/gpu/GeneratedKernels.h"

namespace lfc::codegen {

class KernelBuilder : public ExprBuilder {
public:
  /// Starts the kernel `site.name`, with one flat argument for each of `operands`.
  KernelBuilder(const KernelSite &site, llvm::ArrayRef<mlir::MemRefType> operands, int64_t blocks,
                int64_t threads);

  const GpuKernel &kernel() const { return built; }
  Expr thread() const { return threadIndex; }
  Expr block() const { return blockIndex; }
  mlir::Value sharedArray(int64_t size, mlir::Type element) {
    return addSharedArray(built.function, size, element);
  }

  /// One wide access. `index` is a multiple of the count, a power of two. A store may round.
  Exprs loadAligned(mlir::Value array, Expr index, int64_t count);
  /// The same, as one value of a vector type.
  Expr loadVector(mlir::Value array, Expr index, int64_t count);
  void storeAligned(mlir::Value array, Expr index, llvm::ArrayRef<Expr> values);

  void barrier();
  /// The value of the lane whose number differs from this one's by the bits of `mask`.
  Expr shuffleXor(Expr value, int64_t mask);
  /// Combines `value` over each group of `lanes` neighbours. All of a group get the same result.
  Expr reduceLanes(Expr value, int64_t lanes, llvm::function_ref<Expr(Expr, Expr)> combine);
  /// Sums an index over the threads before this one, and over the block, whose total fits 32 bits.
  /// The block calls this together. It holds one barrier, and needs another before the next call.
  std::pair<Expr, Expr> prefixSum(Expr count);

private:
  int64_t warpWidth;
  GpuKernel built;
  Expr threadIndex, blockIndex;
  mlir::Value warpTotals;
};

} // namespace lfc::codegen
