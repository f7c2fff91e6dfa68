#include "dialects/graph/Slicing.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// Those that mean the same for each matrix of a stack, and that every target can run.
bool suitsSliceFunction(Operation *op) {
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return isa<SplatElementsAttr>(constant.getValue());
  return isa<OrthogonalizeOp, ReshapeOp, SplitOp, ConcatOp, BroadcastOp, ReduceOp, IotaOp,
             LogisticOp, arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::DivFOp, arith::NegFOp,
             arith::CmpFOp, arith::CmpIOp, arith::SelectOp, arith::SIToFPOp, math::AbsFOp,
             math::SqrtOp, math::RsqrtOp, math::ExpOp, math::LogOp, math::TanhOp>(op);
}

} // namespace

LogicalResult SliceFunctionOp::verifyRegions() {
  Block &body = getBody().front();
  Type matrix = body.getNumArguments() == 1 ? body.getArgument(0).getType() : nullptr;
  if (!matrix || !isModelTensor(matrix) || cast<ShapedType>(matrix).getRank() != 2 ||
      !cast<ShapedType>(matrix).getElementType().isF32())
    return emitOpError() << "must take one f32 matrix";
  auto yield = dyn_cast<YieldOp>(body.getTerminator());
  if (!yield || !llvm::equal(yield.getOperandTypes(), ArrayRef(matrix)))
    return emitOpError() << "takes " << matrix << " and must give back the same shape, but gives "
                         << body.getTerminator()->getOperandTypes();
  for (Operation &op : body.without_terminator())
    if (!suitsSliceFunction(&op) || !llvm::all_of(op.getResultTypes(), isModelTensor))
      return op.emitOpError() << "of these types cannot be part of a slice function";
  if (getOwners() && getOwners()->size() != getMatrices().size())
    return emitOpError() << "needs an owner for each matrix";
  return success();
}

LogicalResult OrthogonalizeOp::verify() {
  if (getType().getRank() < 2)
    return emitOpError() << "needs matrices, but has " << getType();
  return success();
}

SliceFunction slicesOf(int64_t dimension, ArrayRef<int64_t> pattern) {
  return [dimension, sizes = Shape(pattern)](Tensor matrix, Orthogonalize orthogonalize) {
    if (llvm::all_equal(sizes) && sizes.front() == matrix.shape()[dimension])
      return orthogonalize(matrix);
    // Equal slices are one batch.
    ArrayRef<int64_t> distinct = llvm::all_equal(sizes) ? ArrayRef(sizes).take_front() : sizes;
    Shape shape(matrix.shape());
    shape[dimension] = llvm::sum_of(distinct);
    shape.insert(shape.begin() + dimension, matrix.shape()[dimension] / shape[dimension]);
    auto repeatsFirstOrBack = [&](Tensor x) {
      return dimension == 0 ? x
                            : x.broadcast({x.shape()[1], x.shape()[0], x.shape()[2]}, {1, 0, 2});
    };
    auto slices = repeatsFirstOrBack(matrix.reshape(shape)).split(dimension + 1, distinct);
    for (Tensor &slice : slices)
      slice = orthogonalize(slice);
    return repeatsFirstOrBack(concat(slices, dimension + 1)).reshape(matrix.shape());
  };
}

OwningOpRef<SliceFunctionOp> trace(MLIRContext *context, StringRef title, ArrayRef<int64_t> shape,
                                   const SliceFunction &function) {
  GraphBuilder b(context);
  auto op = SliceFunctionOp::create(b, title, b.getArrayAttr({}), nullptr);
  Block &body = op.getBody().emplaceBlock();
  Value matrix = body.addArgument(RankedTensorType::get(shape, b.getF32Type()), b.getLoc());
  b.setInsertionPointToEnd(&body);
  Value result = function(b(matrix), [&](Tensor slice) {
    return b(OrthogonalizeOp::create(b, slice.getType(), slice));
  });
  YieldOp::create(b, result);
  return op;
}

Tensor applyToEach(SliceFunctionOp function, Tensor stack) {
  GraphBuilder &b = stack.getBuilder();
  Block &body = function.getBody().front();
  IRMapping mapping;
  mapping.map(Value(body.getArgument(0)), Value(stack));
  for (Operation &op : body.without_terminator())
    cloneBatched(b, op, mapping, [&](Shape shape) {
      shape.insert(shape.begin(), stack.shape()[0]);
      return shape;
    });
  return b(mapping.lookup(body.getTerminator()->getOperand(0)));
}

} // namespace lfc::graph
