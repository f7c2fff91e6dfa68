#include "codegen/fusion/KernelPlan.h"

#include <numeric>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::codegen {

MemRefType flatTypeOf(MemRefType view) {
  Type element = view.getElementType();
  return MemRefType::get(exec::spanOf(view),
                         element.isInteger(1) ? IntegerType::get(view.getContext(), 32) : element);
}

KernelPlan::KernelPlan(exec::KernelOp kernel)
    : FusionAnalysis(kernel.getBody().front()), alignment(kernel.getAlignment()) {
  for (Type type : kernel.getInputs().getAsValueRange<TypeAttr>())
    layouts.push_back(cast<MemRefType>(type));
  for (auto [type, input] :
       llvm::zip_equal(kernel.getOutputs().getAsValueRange<TypeAttr>(), kernel.getOverwrites())) {
    outputArguments.push_back(input >= 0 ? input : layouts.size());
    if (input < 0)
      layouts.push_back(cast<MemRefType>(type));
  }
}

SmallVector<MemRefType> KernelPlan::argumentTypes() const {
  return llvm::map_to_vector(layouts, flatTypeOf);
}

int64_t KernelPlan::vectorWidth(int64_t most, bool aligned) const {
  // The values whose last dimension runs along the domain's.
  DenseSet<Value> wide;
  for (Value result : getResults())
    if (spansDomain(result) || result.getDefiningOp<StripSumOp>())
      wide.insert(result);
  int64_t width = std::gcd(most, columns());
  for (Operation &op : llvm::reverse(getBody().without_terminator())) {
    auto reduce = dyn_cast<ReduceOp>(op);
    if (!(reduce && reduce.isRowReduction()) &&
        llvm::none_of(op.getResults(), [&](Value result) { return wide.contains(result); }))
      continue;
    auto broadcast = dyn_cast<BroadcastOp>(op);
    if (isa<RandomOp>(op) || (broadcast && !llvm::is_contained(broadcast.getDimensions(),
                                                               typeOf(broadcast).getRank() - 1)))
      continue;
    if (auto slice = dyn_cast<SliceOp>(op))
      width = std::gcd(width, slice.getRunLength());
    wide.insert_range(isa<EmbeddingOp, SliceOp>(op) ? op.getOperands().take_front()
                                                    : op.getOperands());
    if (isView(&op))
      wide.insert_range(op.getResults());
  }
  for (Value value : wide)
    width = std::gcd(width, columnsOf(shapeOf(value)));
  if (!aligned)
    return width;

  auto alignWith = [&](Value value, unsigned argument) {
    SmallVector<int64_t> strides = layouts[argument].getStridesAndOffset().first;
    if (wide.contains(value) && !strides.empty())
      for (int64_t stride : ArrayRef(strides).drop_back())
        width = std::gcd(width, stride);
  };
  for (BlockArgument input : getBody().getArguments())
    alignWith(input, input.getArgNumber());
  for (auto [result, argument] : llvm::zip_equal(getResults(), outputArguments))
    alignWith(result, argument);
  return std::gcd(width, alignment);
}

bool KernelPlan::touchesBf16() const {
  return llvm::any_of(layouts, [](MemRefType type) { return type.getElementType().isBF16(); });
}

bool KernelPlan::needsWideIndices() const {
  // Half of what 32 bits hold, so that an index may pass the end before it is checked.
  constexpr int64_t limit = INT32_MAX / 2;
  auto isLarge = [&](Type type) { return cast<ShapedType>(type).getNumElements() > limit; };
  return llvm::any_of(layouts, [&](MemRefType type) { return exec::spanOf(type) > limit; }) ||
         llvm::any_of(getBody(),
                      [&](Operation &op) { return llvm::any_of(op.getResultTypes(), isLarge); });
}

} // namespace lfc::codegen
