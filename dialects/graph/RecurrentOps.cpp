#include "dialects/graph/Graph.h"

#include "mlir/IR/Builders.h"

#define GET_OP_CLASSES
#include "dialects/graph/RecurrentOps.cpp.inc"

using namespace mlir;

namespace lfc::graph {
namespace {

LogicalResult verifyPositions(Operation *op, Value positions, Value tokens) {
  if (positions && shapeOf(positions) != shapeOf(tokens).take_front(2))
    return op->emitOpError() << "needs a position for each token of " << tokens.getType()
                             << ", but has " << positions.getType();
  return success();
}

template <typename Op>
LogicalResult verifyConvolution(Op op) {
  ArrayRef<int64_t> input = shapeOf(op.getInput()), weight = shapeOf(op.getWeight());
  if (input.size() != 3 || weight.size() != 3 || weight[0] != input[2] || weight[1] != 1)
    return op.emitOpError()
           << "needs [batch, sequence, channels] and [channels, 1, kernel size], but has "
           << op.getInput().getType() << " and " << op.getWeight().getType();
  return verifyPositions(op, op.getPositions(), op.getInput());
}

template <typename Op>
LogicalResult verifyScan(Op op) {
  ShapedType key = op.getKey().getType(), value = op.getValue().getType();
  if (op.getQuery().getType() != key || key.getRank() != 4 || value.getRank() != 4 ||
      key.getElementType() != value.getElementType() ||
      key.getShape().take_front(2) != value.getShape().take_front(2) || key.getDimSize(2) == 0 ||
      value.getDimSize(2) % key.getDimSize(2) != 0)
    return op.emitOpError() << "needs a query and a key for each token and group of heads of "
                            << value << ", but has " << op.getQuery().getType() << " and " << key;
  if (shapeOf(op.getLogDecay()) != value.getShape().drop_back())
    return op.emitOpError() << "needs a decay for each token and head of " << value << ", but has "
                            << op.getLogDecay().getType();
  if (op.getChunk() == 0)
    return op.emitOpError() << "needs a chunk of one token or more";
  return verifyPositions(op, op.getPositions(), op.getValue());
}

} // namespace

LogicalResult ConvolutionOp::verify() { return verifyConvolution(*this); }
LogicalResult ConvolutionGradOp::verify() { return verifyConvolution(*this); }

LogicalResult ScanOp::verify() {
  if (failed(verifyScan(*this)))
    return failure();
  if (!getState() && !getNextState())
    return success();
  ArrayRef<int64_t> value = shapeOf(getValue());
  Shape state = {value[0], value[2], value[3], shapeOf(getKey())[3]};
  for (Value each : {Value(getState()), Value(getNextState())})
    if (!each || shapeOf(each) != ArrayRef(state))
      return emitOpError() << "must both take and give a state of shape [" << state << "]";
  if (getPositions() || getChunk() < value[1])
    return emitOpError() << "can go on from a state only in one chunk, without positions";
  return success();
}

LogicalResult ScanGradOp::verify() { return verifyScan(*this); }

} // namespace lfc::graph
