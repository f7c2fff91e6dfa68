#pragma once

#include "codegen/targets/Target.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace lfc::codegen {

/// A kernel and its launch size, both one-dimensional.
///
/// Every argument is a flat, statically sized memref that aliases no argument that is written.
/// Bodies use `arith`, `math`, `scf.for`, `scf.if`, `vector`'s broadcast, extract, from_elements
/// and shuffle in 1-D, loads and stores on flat memrefs (arguments, workgroup attributions and
/// `memref.alloca`), `gpu.thread_id x`, `gpu.block_id x`, `gpu.barrier` and `gpu.shuffle`: what
/// every GPU back end accepts.
struct GpuKernel {
  mlir::gpu::GPUFuncOp function;
  int64_t blocks = 0;
  int64_t threads = 0;
};

/// Where a kernel goes, and what it is for.
struct KernelSite {
  mlir::gpu::GPUModuleOp module;
  mlir::Location location;
  std::string name;
  const GpuDescription &gpu;
};

/// Appends an empty kernel at `site`, and leaves `builder` inside it, before its `gpu.return`.
GpuKernel createGpuKernel(mlir::OpBuilder &builder, const KernelSite &site,
                          llvm::ArrayRef<mlir::MemRefType> arguments, int64_t blocks,
                          int64_t threads);

/// Every shared or private array starts at a multiple of this many bytes.
constexpr int64_t arrayAlignment = 16;
mlir::Value addSharedArray(mlir::gpu::GPUFuncOp kernel, int64_t size, mlir::Type element);

/// The shared memory that one block of `kernel` takes.
int64_t sharedBytesOf(mlir::gpu::GPUFuncOp kernel);

/// Reports whatever in `module` is malformed, or is more than `gpu` can launch.
mlir::LogicalResult verifyGpuKernels(mlir::gpu::GPUModuleOp module, const GpuDescription &gpu);

} // namespace lfc::codegen
