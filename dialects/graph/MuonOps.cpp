#include "dialects/graph/Graph.h"

#include "mlir/IR/Builders.h"

#define GET_OP_CLASSES
#include "dialects/graph/MuonOps.cpp.inc"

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

bool isGraphTensor(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && tensor.hasStaticShape() && tensor.getNumElements() > 0 &&
         (tensor.getElementType().isF32() || tensor.getElementType().isSignlessInteger(32) ||
          tensor.getElementType().isSignlessInteger(1));
}

} // namespace

LogicalResult SliceFunctionOp::verifyRegions() {
  Block &body = getBody().front();
  Type matrix = body.getNumArguments() == 1 ? body.getArgument(0).getType() : nullptr;
  if (!matrix || !isGraphTensor(matrix) || cast<ShapedType>(matrix).getRank() != 2 ||
      !cast<ShapedType>(matrix).getElementType().isF32())
    return emitOpError() << "must take one f32 matrix";
  auto yield = dyn_cast<YieldOp>(body.getTerminator());
  if (!yield || !llvm::equal(yield.getOperandTypes(), ArrayRef(matrix)))
    return emitOpError() << "takes " << matrix << " and must give back the same shape, but gives "
                         << body.getTerminator()->getOperandTypes();
  for (Operation &op : body.without_terminator())
    if (!suitsSliceFunction(&op) || !llvm::all_of(op.getResultTypes(), isGraphTensor))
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

} // namespace lfc::graph
