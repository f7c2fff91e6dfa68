#include "codegen/fusion/KernelPlan.h"

#include "llvm/ADT/TypeSwitch.h"

#include <numeric>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::codegen {
namespace {

int64_t vectorRun(ArrayRef<int64_t> shape) {
  return shape.empty() ? 1 : shape[vectorDimension(shape)];
}

/// What a vector's width must divide for `op` to make it from whole vectors; 0 for any width.
int64_t widthThrough(Operation *op) {
  ArrayRef<int64_t> shape = shapeOf(op->getResult(0));
  int64_t along = vectorDimension(shape);
  return TypeSwitch<Operation *, int64_t>(op)
      .Case([&](BroadcastOp broadcast) {
        const int64_t *kept = llvm::find(broadcast.getDimensions(), along);
        bool transposes = kept != broadcast.getDimensions().end() &&
                          kept - broadcast.getDimensions().begin() !=
                              vectorDimension(shapeOf(broadcast.getInput()));
        return transposes ? 1 : vectorRun(shape);
      })
      .Case([&](SplitOp split) {
        if (separatesPairs(split))
          return vectorRun(shape);
        along = vectorDimension(shapeOf(split.getInput()));
        int64_t width = 0;
        for (Value part : split.getResults())
          width = std::gcd(width, shapeOf(part)[along]);
        return width;
      })
      .Case([&](IotaOp) { return vectorRun(shape); })
      .Case([&](SliceOp slice) { return slice.getRunLength(); })
      .Case([&](ReduceOp reduce) { return columnsOf(shapeOf(reduce.getInput())); })
      .Case<EmbeddingOp, RandomOp>([&](auto) { return columnsOf(shape); })
      .Case([&](RandomAtOp) { return vectorRun(shape); })
      .Default(int64_t{0});
}

OperandRange wideOperandsOf(Operation *op) {
  if (isa<RandomAtOp>(op))
    return op->getOperands().drop_front();
  auto broadcast = dyn_cast<BroadcastOp>(op);
  if (isa<RandomOp>(op) || (broadcast && !followsVectors(broadcast)))
    return op->getOperands().take_front(0);
  return isa<EmbeddingOp, SliceOp>(op) ? op->getOperands().take_front() : op->getOperands();
}

/// What a vector's width must divide for it to be one access.
int64_t widthIn(MemRefType layout, bool aligned) {
  int64_t run = 1, gaps = 0;
  SmallVector<int64_t> strides = layout.getStridesAndOffset().first;
  for (auto [size, stride] : llvm::reverse(llvm::zip_equal(layout.getShape(), strides))) {
    if (gaps == 0 && stride == run)
      run *= size;
    else if (size > 1)
      gaps = std::gcd(gaps, stride);
  }
  return aligned ? std::gcd(run, gaps) : run;
}

} // namespace

int64_t vectorDimension(ArrayRef<int64_t> shape) {
  int64_t dimension = std::ssize(shape) - 1;
  while (dimension > 0 && shape[dimension] == 1)
    --dimension;
  return dimension;
}

bool followsVectors(BroadcastOp op) {
  return llvm::is_contained(op.getDimensions(), vectorDimension(shapeOf(op)));
}

bool separatesPairs(SplitOp op) {
  ArrayRef<int64_t> shape = shapeOf(op.getInput());
  return op.getNumResults() == 2 && shape.back() == 2 && op.getDimension() + 1 == std::ssize(shape);
}

MemRefType flatTypeOf(MemRefType view) {
  Type element = view.getElementType();
  return MemRefType::get(exec::spanOf(view),
                         element.isInteger(1) ? IntegerType::get(view.getContext(), 32) : element);
}

KernelPlan::KernelPlan(exec::KernelOp kernel)
    : FusionAnalysis(kernel.getBody().front()), alignment(kernel.getAlignment()),
      runs(kernel.getLimit().value_or(0)) {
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
  // The values that are read or computed a vector at a time.
  DenseSet<Value> wide;
  for (Value result : getResults())
    if (spansDomain(result) || isa<StripSumOp, ConcatOp>(result.getDefiningOp()))
      wide.insert(result);
  int64_t width = std::gcd(most, getDomain().byRows ? columns() : vectorRun(getDomain().shape));
  for (Operation &op : llvm::reverse(getBody().without_terminator())) {
    auto reduce = dyn_cast<ReduceOp>(op);
    if (!(reduce && reduce.isRowReduction()) && !isa<QuantizeOp>(op) &&
        llvm::none_of(op.getResults(), [&](Value result) { return wide.contains(result); }))
      continue;
    width = std::gcd(width, widthThrough(&op));
    wide.insert_range(wideOperandsOf(&op));
  }

  auto fitInto = [&](Value value, unsigned argument) {
    if (wide.contains(value))
      width = std::gcd(width, widthIn(layouts[argument], aligned));
  };
  for (BlockArgument input : getBody().getArguments())
    fitInto(input, input.getArgNumber());
  for (auto [result, argument] : llvm::zip_equal(getResults(), outputArguments))
    fitInto(result, argument);
  return aligned ? std::gcd(width, alignment) : width;
}

bool KernelPlan::touchesNarrowReals() const {
  return llvm::any_of(layouts, [](MemRefType type) {
    return type.getElementType().isFloat() && !type.getElementType().isF32();
  });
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
