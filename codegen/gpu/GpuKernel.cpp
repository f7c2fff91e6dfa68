#include "codegen/gpu/GpuKernel.h"

#include "codegen/gpu/simt/Simt.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Interfaces/DataLayoutInterfaces.h"

#include <limits>

using namespace mlir;

namespace lfc::codegen {
namespace {

constexpr int64_t maxBlocks = std::numeric_limits<int32_t>::max();
/// More would be slow on any GPU, and would overrun a fiber's stack under emulation.
constexpr int64_t maxPrivateBytes = 32 * 1024L;

int64_t paddedBytesOf(Value array) {
  auto type = cast<MemRefType>(array.getType());
  uint64_t bytes = type.getNumElements() * DataLayout().getTypeSize(type.getElementType());
  return llvm::alignTo(bytes, arrayAlignment);
}

bool isFlat(Type type) {
  auto memref = dyn_cast<MemRefType>(type);
  return memref && memref.getRank() == 1 && memref.hasStaticShape() &&
         memref.getLayout().isIdentity();
}

bool isIdentifier(StringRef name) {
  return !name.empty() && !llvm::isDigit(name.front()) &&
         llvm::all_of(name, [](char letter) { return llvm::isAlnum(letter) || letter == '_'; });
}

LogicalResult verifyKernel(gpu::GPUFuncOp kernel, const GpuDescription &gpu) {
  auto error = [&] { return emitError(kernel.getLoc()) << "kernel " << kernel.getName() << ' '; };
  if (!isIdentifier(kernel.getName()))
    return error() << "needs a name of letters, digits and underscores";
  if (!kernel.getKnownBlockSize() || !kernel.getKnownGridSize())
    return error() << "does not state its launch size";
  int64_t threads = kernel.getKnownBlockSize()->front();
  if (threads < 1 || threads > gpu.maxBlockThreads)
    return error() << "has " << threads << " threads a block, and " << gpu.chip << " allows 1 to "
                   << gpu.maxBlockThreads;
  if (kernel.getKnownGridSize()->front() < 1)
    return error() << "needs 1 to " << maxBlocks << " blocks";

  SmallVector<Value> arrays;
  kernel.walk([&](memref::AllocaOp array) { arrays.push_back(array); });
  if (!llvm::all_of(kernel.front().getArgumentTypes(), isFlat) ||
      !llvm::all_of(ValueRange(arrays).getTypes(), isFlat))
    return error() << "may only use flat memrefs of a static size";
  int64_t room = arenaOf(kernel) ? gpu.mostSharedBytes() : gpu.sharedBytes;
  if (int64_t bytes = sharedBytesOf(kernel); bytes > room)
    return error() << "takes " << bytes << " bytes of shared memory, and " << gpu.chip << " has "
                   << room;
  if (int64_t bytes = llvm::sum_of(llvm::map_range(arrays, paddedBytesOf)); bytes > maxPrivateBytes)
    return error() << "takes " << bytes << " bytes of private memory, and the limit is "
                   << maxPrivateBytes;
  return success();
}

} // namespace

GpuKernel createGpuKernel(OpBuilder &builder, const KernelSite &site,
                          ArrayRef<MemRefType> arguments, int64_t blocks, int64_t threads) {
  builder.setInsertionPointToEnd(gpu::GPUModuleOp(site.module).getBody());
  auto function =
      gpu::GPUFuncOp::create(builder, site.location, site.name,
                             builder.getFunctionType(llvm::to_vector_of<Type>(arguments), {}));
  function->setAttr(gpu::GPUDialect::getKernelFuncAttrName(), builder.getUnitAttr());
  // A size that no launch can have becomes 0, which `verifyGpuKernels` reports.
  auto launchSize = [&](int64_t size) {
    return builder.getDenseI32ArrayAttr({size <= maxBlocks ? static_cast<int32_t>(size) : 0, 1, 1});
  };
  function.setKnownBlockSizeAttr(launchSize(threads));
  function.setKnownGridSizeAttr(launchSize(blocks));
  for (unsigned index = 0; index < arguments.size(); ++index)
    function.setArgAttr(index, "llvm.noalias", builder.getUnitAttr());

  builder.setInsertionPointToEnd(&function.front());
  builder.setInsertionPoint(gpu::ReturnOp::create(builder, site.location));
  return {function, blocks, threads};
}

Value addSharedArray(gpu::GPUFuncOp kernel, int64_t size, Type element) {
  auto space = gpu::AddressSpaceAttr::get(kernel.getContext(), gpu::AddressSpace::Workgroup);
  // LLVM may widen the load of an array's last elements to 16 bytes.
  size = llvm::alignTo(size, 16 / DataLayout().getTypeSize(element));
  return kernel.addWorkgroupAttribution(
      MemRefType::get(size, element, MemRefLayoutAttrInterface(), space), kernel.getLoc());
}

int64_t sharedBytesOf(gpu::GPUFuncOp kernel) {
  return llvm::sum_of(llvm::map_range(kernel.getWorkgroupAttributions(), paddedBytesOf));
}

BlockArgument arenaOf(gpu::GPUFuncOp kernel) {
  for (BlockArgument array : kernel.getWorkgroupAttributions())
    if (llvm::any_of(array.getUsers(), llvm::IsaPred<memref::ViewOp>))
      return array;
  return {};
}

int64_t dynamicSharedBytesOf(gpu::GPUFuncOp kernel, const GpuDescription &gpu) {
  BlockArgument arena = arenaOf(kernel);
  return arena && gpu.dynamicSharedBytes > 0 ? paddedBytesOf(arena) : 0;
}

TensorMap tensorMapOf(Operation *op) {
  auto load = cast<simt::TmaLoadOp>(op);
  TensorMap map{cast<BlockArgument>(load.getSource()).getArgNumber(),
                getElementTypeOrSelf(load.getSource()).getIntOrFloatBitWidth() / 8,
                llvm::to_vector(llvm::reverse(load.getSizes())),
                {},
                llvm::to_vector(llvm::reverse(load.getBox()))};
  for (int64_t stride : llvm::reverse(load.getStrides().drop_back()))
    map.strides.push_back(stride * map.elementBytes);
  return map;
}

SmallVector<TensorMap, 0> tensorMapsOf(gpu::GPUFuncOp kernel) {
  SmallVector<TensorMap, 0> maps;
  kernel.walk([&](simt::TmaLoadOp load) {
    if (TensorMap map = tensorMapOf(load); !llvm::is_contained(maps, map))
      maps.push_back(std::move(map));
  });
  return maps;
}

LogicalResult verifyGpuKernels(gpu::GPUModuleOp module, const GpuDescription &gpu) {
  if (failed(verify(module)))
    return failure();
  for (Operation &op : *module.getBody()) {
    auto kernel = dyn_cast<gpu::GPUFuncOp>(op);
    if (!kernel || !kernel.isKernel())
      return op.emitOpError("is not a kernel, and a GPU module holds nothing else");
    if (failed(verifyKernel(kernel, gpu)))
      return failure();
  }
  return success();
}

} // namespace lfc::codegen
