// `graph.quantize`, and the scales that it makes for matmuls.

#include "dialects/graph/Graph.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace lfc::graph {
namespace {

bool isStack(Scaling scaling, bool grouped) { return grouped && scaling == Scaling::Squares; }

/// The values' type, and the scales' or null.
std::pair<Type, Type> quantizedTypes(Value input, Scaling scaling, bool transposed, bool grouped) {
  Shape shape(shapeOf(input));
  if (transposed && isStack(scaling, grouped))
    shape = {shape.front(), shape.back(), rowsOf(shape) / shape.front()};
  else if (transposed)
    shape = {columnsOf(shape), rowsOf(shape)};
  MLIRContext *context = input.getContext();
  return {RankedTensorType::get(shape, Float8E4M3FNType::get(context)),
          scaling == Scaling::Tensor ? nullptr
                                     : RankedTensorType::get(scalesShape(shape, scaling, grouped),
                                                             Float32Type::get(context))};
}

} // namespace

Shape scalesShape(ArrayRef<int64_t> values, Scaling scaling, bool grouped) {
  auto blocks = [](int64_t size) { return llvm::divideCeilSigned(size, scaleBlock); };
  auto padded = [](int64_t size) { return static_cast<int64_t>(llvm::alignTo(size, 4)); };
  int64_t rows = rowsOf(values), across = blocks(columnsOf(values));
  if (scaling == Scaling::Tensor)
    return {};
  if (scaling == Scaling::Lines)
    return grouped ? Shape{rows, across} : Shape{across, padded(rows)};
  return grouped ? Shape{values.front(), blocks(rows / values.front()), across}
                 : Shape{blocks(rows), padded(across)};
}

void QuantizeOp::build(OpBuilder &builder, OperationState &state, Value input, Scaling scaling,
                       bool transposed, bool grouped) {
  auto [values, scales] = quantizedTypes(input, scaling, transposed, grouped);
  build(builder, state, values, scales, input, scaling, transposed, grouped);
}

int64_t QuantizeOp::getMatrices() {
  return isStack(getScaling(), getGrouped()) ? shapeOf(getInput()).front() : 1;
}

LogicalResult QuantizeOp::verify() {
  ArrayRef<int64_t> shape = shapeOf(getInput());
  if (shape.size() < (isStack(getScaling(), getGrouped()) ? 3 : 2) ||
      shape.back() % fp8Multiple != 0 ||
      (getTransposed() && rowsOf(shape) / getMatrices() % fp8Multiple != 0))
    return emitOpError() << "needs matrices whose rows, before and after, are multiples of "
                         << fp8Multiple << " elements, but has " << getInput().getType();
  auto [values, scales] = quantizedTypes(getInput(), getScaling(), getTransposed(), getGrouped());
  if (getValues().getType() != values || (getScales() ? getScales().getType() : Type()) != scales)
    return emitOpError() << "must give " << values << (scales ? " and " : " and no scales")
                         << (scales ? TypeRange(scales) : TypeRange());
  return success();
}

Type narrowResultOf(Value operand) {
  return isFp8(operand) ? BFloat16Type::get(operand.getContext()) : elementOf(operand);
}

LogicalResult verifyScales(Operation *op, Value lhs, Value rhs, ValueRange scales, Scaling scaling,
                           bool grouped, bool contractsColumns) {
  if (scales.size() != (isFp8(lhs) ? 2 : 0))
    return op->emitOpError() << "needs a scale for each operand if they are FP8, and only then";
  if (scales.empty())
    return success();
  if (!contractsColumns)
    return op->emitOpError() << "can multiply FP8 operands only as lhs x rhs^T";
  std::array needed = {
      scalesShape(shapeOf(lhs), scaling == Scaling::Tensor ? scaling : Scaling::Lines, grouped),
      scalesShape(shapeOf(rhs), scaling, grouped)};
  for (auto [own, shape] : llvm::zip_equal(scales, needed))
    if (shapeOf(own) != ArrayRef(shape))
      return op->emitOpError() << "has scales of " << own.getType() << ", but needs [" << shape
                               << "]";
  return success();
}

} // namespace lfc::graph
