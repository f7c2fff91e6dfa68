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
/// every GPU back end accepts. A kernel on tiles also has the `simt` ops of its target, and takes
/// its shared memory as `memref.view`s of one array of bytes, its arena.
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

/// Where TMA or wgmma may read it, an arena starts at a multiple of this many bytes.
constexpr int64_t swizzleAlignment = 1024;
/// Null if it has none.
mlir::BlockArgument arenaOf(mlir::gpu::GPUFuncOp kernel);
/// How much of that its launch on a real GPU must ask for.
int64_t dynamicSharedBytesOf(mlir::gpu::GPUFuncOp kernel, const GpuDescription &gpu);

/// How TMA reads boxes from one of a kernel's arguments, with zeros outside it. Dimensions come
/// innermost first, as the driver takes them. The swizzle spans the box's innermost dimension.
struct TensorMap {
  unsigned argument = 0;
  int64_t elementBytes = 0;
  /// The strides are in bytes, and leave out the innermost dimension.
  llvm::SmallVector<int64_t> sizes, strides, box;

  int64_t swizzleBytes() const { return box.front() * elementBytes; }
  bool operator==(const TensorMap &) const = default;
};

/// Of a `simt.tma_load`.
TensorMap tensorMapOf(mlir::Operation *load);
/// On a real GPU a kernel takes a pointer to each of these, after its own arguments.
llvm::SmallVector<TensorMap, 0> tensorMapsOf(mlir::gpu::GPUFuncOp kernel);

template <class... Ops>
bool holdsAny(mlir::Operation *root) {
  return root
      ->walk([](mlir::Operation *op) {
        return mlir::WalkResult(mlir::failure(mlir::isa<Ops...>(op)));
      })
      .wasInterrupted();
}

/// Reports whatever in `module` is malformed, or is more than `gpu` can launch.
mlir::LogicalResult verifyGpuKernels(mlir::gpu::GPUModuleOp module, const GpuDescription &gpu);

} // namespace lfc::codegen
