#include "codegen/gpu/KernelBuilder.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

llvm::MaybeAlign wholeAlignment(VectorType type) {
  return llvm::MaybeAlign(type.getNumElements() * type.getElementTypeBitWidth() / 8);
}

} // namespace

KernelBuilder::KernelBuilder(const KernelSite &site, ArrayRef<MemRefType> operands, int64_t blocks,
                             int64_t threads)
    : ExprBuilder(site.location), warpWidth(site.gpu.warpWidth) {
  built = createGpuKernel(opBuilder, site, llvm::map_to_vector(operands, flatten), blocks, threads);
  arguments = built.function.getArguments();
  threadIndex = create<gpu::ThreadIdOp>(gpu::Dimension::x);
  blockIndex = create<gpu::BlockIdOp>(gpu::Dimension::x);
}

Expr KernelBuilder::loadVector(Value array, Expr index, int64_t count) {
  auto type = VectorType::get({count}, getElementTypeOrSelf(array));
  return {*this, vector::LoadOp::create(opBuilder, loc, type, array, index.emit(*this),
                                        /*nontemporal=*/false, wholeAlignment(type))};
}

Exprs KernelBuilder::loadAligned(Value array, Expr index, int64_t count) {
  Value lanes = loadVector(array, index, count).emit(*this);
  Exprs values;
  for (int64_t lane = 0; lane < count; ++lane)
    values.push_back(create<vector::ExtractOp>(lanes, lane));
  return values;
}

void KernelBuilder::storeAligned(Value array, Expr index, ArrayRef<Expr> values) {
  auto type = VectorType::get({static_cast<int64_t>(values.size())}, getElementTypeOrSelf(array));
  auto elements = llvm::map_to_vector(values, [&](Expr value) { return storable(array, value); });
  Value lanes = vector::FromElementsOp::create(opBuilder, loc, type, elements);
  vector::StoreOp::create(opBuilder, loc, lanes, array, index.emit(*this), /*nontemporal=*/false,
                          wholeAlignment(type));
}

void KernelBuilder::barrier() { gpu::BarrierOp::create(opBuilder, loc); }

Expr KernelBuilder::shuffleXor(Expr value, int64_t mask) {
  auto shuffle =
      gpu::ShuffleOp::create(opBuilder, loc, value.emit(*this), static_cast<int32_t>(mask),
                             static_cast<int32_t>(warpWidth), gpu::ShuffleMode::XOR);
  return {*this, shuffle.getShuffleResult()};
}

Expr KernelBuilder::reduceLanes(Expr value, int64_t lanes, function_ref<Expr(Expr, Expr)> combine) {
  for (int64_t mask = 1; mask < lanes; mask *= 2)
    value = combine(value, shuffleXor(value, mask));
  return value;
}

std::pair<Expr, Expr> KernelBuilder::prefixSum(Expr count) {
  int64_t warps = built.threads / warpWidth;
  if (!warpTotals)
    warpTotals = sharedArray(warps, opBuilder.getI32Type());
  count = toWord(count);
  Expr before = toWord(constant(0));
  Expr total = before;
  for (int64_t mask = 1; mask < warpWidth; mask *= 2) {
    Expr other = shuffleXor(count, mask);
    before = before + select((thread() & mask) != 0, other, 0);
    count = count + other;
  }
  Expr ownWarp = thread() / warpWidth;
  when(thread() % warpWidth == 0, [&] { store(warpTotals, ownWarp, count); });
  barrier();
  for (int64_t warp = 0; warp < warps; ++warp) {
    Expr warpTotal = load(warpTotals, warp);
    before = before + select(warp < ownWarp, warpTotal, 0);
    total = total + warpTotal;
  }
  return {toIndex(before), toIndex(total)};
}

} // namespace lfc::codegen
