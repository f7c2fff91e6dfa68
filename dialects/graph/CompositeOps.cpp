#include "dialects/graph/Graph.h"

#include "mlir/IR/Builders.h"

#define GET_OP_CLASSES
#include "dialects/graph/CompositeOps.cpp.inc"

using namespace mlir;

namespace lfc::graph {
namespace {

Type elementOf(Value value) { return typeOf(value).getElementType(); }

template <typename Op>
LogicalResult verifyHead(Op op) {
  if (op.getBias() && shapeOf(op.getBias()) != shapeOf(op.getWeight()).take_front())
    return op.emitOpError() << "needs a bias for each row of " << op.getWeight().getType();
  if (ValueRange factors = op.getAdapter();
      !factors.empty() && (factors.size() != 2 || shapeOf(factors[0]).empty() ||
                           shapeOf(factors[0]).drop_back() != shapeOf(op.getHidden()).drop_back() ||
                           shapeOf(factors[1]) != ArrayRef<int64_t>{shapeOf(op.getWeight())[0],
                                                                    shapeOf(factors[0]).back()}))
    return op.emitOpError() << "needs an adapter of two factors with one rank, which have the rows "
                            << "of the hidden states and of the weight";
  if (HeadAttr settings = op.getSettingsAttr();
      settings && settings.getSoftcap() && settings.getSoftcap().getValueAsDouble() <= 0)
    return op.emitOpError() << "needs a softcap above 0";
  return success();
}

template <typename Op>
LogicalResult verifyLossHead(Op op, Value perTarget) {
  Value weight = op.getWeight(), targets = op.getTargets();
  int64_t vocabulary = op.getVocabulary();
  if (failed(verifyLookUp(op, weight, targets, op.getHidden())))
    return failure();
  if (shapeOf(perTarget) != shapeOf(targets))
    return op->emitOpError() << "has " << perTarget.getType() << " for " << targets.getType();
  // A rank's part of the weight may have fewer.
  if (vocabulary > shapeOf(weight)[0] && !op->hasAttr("dist.block_of"))
    return op->emitOpError() << "has a vocabulary of " << vocabulary << ", but a weight of "
                             << shapeOf(weight)[0] << " rows";
  return verifyHead(op);
}

} // namespace

LogicalResult verifyProduct(Operation *op, Value lhs, bool transposeLhs, Value rhs,
                            bool transposeRhs, Value bias, Value result) {
  auto matrix = [](Value value, bool transposed) {
    int64_t rows = rowsOf(shapeOf(value)), columns = columnsOf(shapeOf(value));
    return transposed ? std::pair(columns, rows) : std::pair(rows, columns);
  };
  auto [m, k] = matrix(lhs, transposeLhs);
  auto [rhsK, n] = matrix(rhs, transposeRhs);
  if (k != rhsK || matrix(result, false) != std::pair(m, n))
    return op->emitOpError() << "multiplies " << m << " x " << k << " by " << rhsK << " x " << n
                             << " into " << result.getType();
  if (elementOf(lhs) != elementOf(rhs) ||
      (elementOf(result) != narrowResultOf(lhs) && !elementOf(result).isF32()))
    return op->emitOpError() << "needs operands of one type, and a result of that type or f32";
  if (bias && (shapeOf(bias) != ArrayRef(n) || elementOf(bias) != elementOf(result)))
    return op->emitOpError() << "adds a bias of " << bias.getType() << " to " << result.getType();
  return success();
}

LogicalResult verifyAttention(Operation *op, Value query, Value key, Value value, Value output,
                              Value lse, Value random, Value origin, Value spans,
                              AttentionAttr settings) {
  ArrayRef<int64_t> q = shapeOf(query), k = shapeOf(key), v = shapeOf(value);
  if (q.size() != 4 || k.size() != 4 || q[0] != k[0] || q[3] != k[3] || k[2] == 0 ||
      q[2] % k[2] != 0 || v.size() != 4 || v.drop_back() != k.drop_back() || v[3] > k[3])
    return op->emitOpError() << "cannot attend with " << query.getType() << " to " << key.getType()
                             << " and " << value.getType();
  if (shapeOf(output) != ArrayRef<int64_t>{q[0], q[1], q[2], v[3]} ||
      shapeOf(lse) != ArrayRef<int64_t>{q[0], q[2], q[1]})
    return op->emitOpError()
           << "needs an output with the query's heads and the value's size, and lse of "
           << "[batch, heads, sequence]";
  if (!llvm::all_equal({elementOf(query), elementOf(key), elementOf(value), elementOf(output)}))
    return op->emitOpError() << "needs one element type for query, key, value and output";
  if (static_cast<bool>(random) != static_cast<bool>(settings.getDropout()))
    return op->emitOpError() << "needs a random state if it has dropout, and only then";
  bool isCached = origin && shapeOf(origin) == ArrayRef<int64_t>{q[0], originWords};
  if (static_cast<bool>(origin) != (settings.getWholeLength() > 0) ||
      (origin && !isCached && shapeOf(origin) != ArrayRef(originWords)))
    return op->emitOpError() << "needs an origin of " << originWords
                             << " words if it has a whole_length, and only then";
  if (isCached ? spans || random : q[1] != k[1])
    return op->emitOpError() << "needs as many keys as queries, or else an origin for each row, "
                             << "and neither spans nor dropout";
  // A rank's part of a row has the spans of all of it.
  if (spans && (typeOf(spans).getRank() != 3 || shapeOf(spans)[0] != q[0] ||
                shapeOf(spans)[1] < std::max(q[1], settings.getWholeLength()) ||
                (shapeOf(spans)[2] != spanWords && shapeOf(spans)[2] != longSpanWords)))
    return op->emitOpError() << "needs spans of [batch, length, 2 or 5]";
  return success();
}

LogicalResult verifyLookUp(Operation *op, Value table, Value ids, Value rows) {
  Shape expected(shapeOf(ids));
  expected.push_back(columnsOf(shapeOf(table)));
  if (typeOf(table).getRank() != 2 || shapeOf(rows) != ArrayRef(expected))
    return op->emitOpError() << "needs a row of " << table.getType() << " for each of "
                             << ids.getType() << ", but has " << rows.getType();
  return success();
}

LogicalResult PrefixSumOp::verify() {
  if (getDimension() >= getType().getRank())
    return emitOpError() << "sums along dimension " << getDimension() << " of " << getType();
  return success();
}

OpOperand *initOf(Value result) {
  auto call = result.getDefiningOp<LibraryCall>();
  if (!call || call.getOverwritten().empty())
    return nullptr;
  return &call.getOverwritten()[cast<OpResult>(result).getResultNumber()];
}

bool isInit(OpOperand &operand) {
  auto call = dyn_cast<LibraryCall>(operand.getOwner());
  return call && llvm::is_contained(llvm::make_pointer_range(call.getOverwritten()), &operand);
}

MutableArrayRef<OpOperand> MatmulOp::getOverwritten() { return getInitMutable(); }
MutableArrayRef<OpOperand> ScatterAddOp::getOverwritten() { return getInitMutable(); }
bool ScatterAddOp::needsDenseMemory() { return true; }
MutableArrayRef<OpOperand> ScatterOp::getOverwritten() { return getInitMutable(); }
bool ScatterOp::needsDenseMemory() { return true; }

LogicalResult MatmulOp::verify() {
  if (getInit() && getInit().getType() != getType())
    return emitOpError() << "adds " << getInit().getType() << " to " << getType();
  if (failed(verifyScales(*this, getLhs(), getRhs(), getScales(), getScaling(), false,
                          !getTransposeLhs() && getTransposeRhs())))
    return failure();
  return verifyProduct(*this, getLhs(), getTransposeLhs(), getRhs(), getTransposeRhs(), getBias(),
                       getResult());
}

LogicalResult AttentionOp::verify() {
  return verifyAttention(*this, getQuery(), getKey(), getValue(), getOutput(), getLse(),
                         getRandom(), getOrigin(), getSpans(), getSettings());
}

LogicalResult AttentionGradOp::verify() {
  return verifyAttention(*this, getQuery(), getKey(), getValue(), getOutput(), getLse(),
                         getRandom(), getOrigin(), getSpans(), getSettings());
}

LogicalResult EmbeddingOp::verify() {
  return verifyLookUp(*this, getTable(), getIds(), getResult());
}

LogicalResult ScatterAddOp::verify() { return verifyLookUp(*this, getInit(), getIds(), getRows()); }

LogicalResult ScatterOp::verify() { return verifyLookUp(*this, getInit(), getIds(), getRows()); }

LogicalResult MoveRowsOp::verify() {
  ArrayRef<int64_t> input = shapeOf(getInput()), result = shapeOf(*this);
  if (input.size() != 3 || result.size() != 3 || input[0] != result[0] || input[2] != result[2] ||
      shapeOf(getSources()) != result.drop_back() || shapeOf(getTargets()) != input.drop_back())
    return emitOpError() << "needs a target for each vector of " << getInput().getType()
                         << ", and a source for each of " << getType();
  return success();
}

LogicalResult LogitsOp::verify() {
  ArrayRef<int64_t> hidden = shapeOf(getHidden()), weight = shapeOf(getWeight());
  if (hidden.empty() || weight.size() != 2 || weight[1] != hidden.back() ||
      getType().getRank() == 0 || shapeOf(*this).drop_back() != hidden.drop_back())
    return emitOpError() << "cannot make " << getType() << " from " << getHidden().getType()
                         << " and " << getWeight().getType();
  return verifyHead(*this);
}

LogicalResult LossHeadOp::verify() { return verifyLossHead(*this, getResult()); }

LogicalResult LossHeadGradOp::verify() {
  if (getDOthers().size() != (getBias() ? 1 : 0) + getAdapter().size())
    return emitOpError()
           << "needs a gradient for a bias and for an adapter's factors, and no other";
  return verifyLossHead(*this, getDResult());
}

} // namespace lfc::graph
