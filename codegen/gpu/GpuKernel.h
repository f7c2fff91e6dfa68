#pragma once

#include "codegen/targets/Target.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace lfc::codegen {

/// A kernel and its launch size, both one-dimensional.
///
/// Every argument is a flat, statically sized memref that aliases no argument that is written.
/// Bodies use `arith`, `math`, `scf.for`, `scf.if`, 1-D `vector` ops, loads and stores on flat
/// memrefs (arguments, workgroup attributions and `memref.alloca`), `gpu.thread_id x`,
/// `gpu.block_id x`, `gpu.barrier` and `gpu.shuffle`: what every GPU back end accepts.
struct GpuKernel {
  mlir::gpu::GPUFuncOp function;
  int64_t blocks = 0;
  int64_t threads = 0;
};

/// Appends an empty kernel to `module`, and leaves `builder` inside it, before its `gpu.return`.
GpuKernel createGpuKernel(mlir::OpBuilder &builder, mlir::gpu::GPUModuleOp module,
                          mlir::Location location, llvm::StringRef name,
                          llvm::ArrayRef<mlir::MemRefType> arguments, int64_t blocks,
                          int64_t threads);

/// Every shared or private array starts at a multiple of this many bytes.
constexpr int64_t arrayAlignment = 16;
/// Says so on each, for a lowering to LLVM.
void alignArrays(mlir::gpu::GPUModuleOp module);

/// The shared memory that one block of `kernel` takes.
int64_t sharedBytesOf(mlir::gpu::GPUFuncOp kernel);

/// Reports whatever in `module` is malformed, or is more than `gpu` can launch.
mlir::LogicalResult verifyGpuKernels(mlir::gpu::GPUModuleOp module, const GpuDescription &gpu);

} // namespace lfc::codegen
