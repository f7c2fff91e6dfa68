#include "dialects/graph/ReverseSweep.h"
#include "dialects/graph/Sharding.h"

using namespace mlir;

namespace lfc::graph {
namespace {

template <typename Op>
LogicalResult verifyExperts(Op op) {
  ArrayRef<int64_t> hidden = shapeOf(op.getHidden()), ids = shapeOf(op.getIds());
  ArrayRef<int64_t> down = shapeOf(op.getDown());
  if (hidden.empty() || ids.empty() || hidden.drop_back() != ids.drop_back() ||
      shapeOf(op.getWeights()) != ids)
    return op.emitOpError() << "needs as many ids as weights for each row of "
                            << op.getHidden().getType();
  auto stacks = [&](int64_t matrices) {
    return shapeOf(op.getGateUp()) == ArrayRef<int64_t>{down[0], matrices, down[2], down[1]};
  };
  if (down.size() != 3 || down[1] != hidden.back() || !(stacks(1) || stacks(2)))
    return op.emitOpError() << "cannot pass " << op.getHidden().getType() << " through "
                            << op.getGateUp().getType() << " and " << op.getDown().getType();
  int64_t parts = shapeOf(op.getGateUp())[1];
  if (op.getBias() && shapeOf(op.getBias()) != ArrayRef<int64_t>{down[0], down[2] * parts})
    return op.emitOpError() << "needs adapters in pairs that suit its matrices, after any bias of "
                            << down[0] << " x " << down[2] * parts;
  if ((op.getLimit() || op.getUpOffset()) && parts != 2)
    return op.emitOpError() << "has a limit or an offset, which needs both a gate and an up matrix";
  SmallVector<Value> matrices = {op.getGateUp(), op.getDown()};
  ValueRange adapters = op.getAdapters();
  for (Value matrix : ArrayRef(matrices).drop_front(op.getAdaptsGateUp() ? 0 : 1)) {
    if (adapters.size() < 2)
      break;
    Shape first(shapeOf(matrix)), second(first);
    first[first.size() - 2] = second.back() = columnsOf(shapeOf(adapters[1]));
    if (shapeOf(adapters[0]) == ArrayRef(first) && shapeOf(adapters[1]) == ArrayRef(second))
      adapters = adapters.drop_front(2);
  }
  if (!adapters.empty() || op.getAdapters().empty() == op.getAdapterScale().has_value())
    return op.emitOpError() << "needs adapters in pairs that suit its matrices, and then a scale";
  return success();
}

/// Ranks may share the tokens, the experts and their width. The axes that cut the experts cut the
/// tokens too, and along those the op itself takes each token to its experts.
template <typename Op>
void mapExperts(ShardingRule &rule, Op op) {
  rule.scatters = true;
  TensorMapping tokens = rule.freely(op.getHidden());
  tokens.dimensions.back().clear();
  Axes sharing = rule.mesh.axesFor("experts");
  if (!sharing.empty())
    for (auto [dimension, name] :
         llvm::zip(ArrayRef(tokens.dimensions).drop_back(), std::array{"batch", "routed_sequence"}))
      rule.factors[dimension.front()].fixed = rule.mesh.axesFor(name);
  DimMapping all = rule.factor(shapeOf(op.getDown()).front(), sharing);
  DimMapping width = rule.factor(shapeOf(op.getDown()).back());
  rule.operands = {tokens, tokens, tokens, TensorMapping{{all, {}, width, {}}},
                   TensorMapping{{all, {}, width}}};
  if (op.getBias())
    rule.operands.push_back(
        {{all, {width.front(), rule.factor(shapeOf(op.getGateUp())[1], Axes()).front()}}});
  if (op.getAdaptsGateUp())
    rule.operands.append({TensorMapping{{all, {}, {}, {}}}, rule.operands[3]});
  if (rule.operands.size() < 5 + op.getExtras().size())
    rule.operands.append({rule.operands[4], TensorMapping{{all, {}, {}}}});
}

} // namespace

LogicalResult verifyGroupedMatmul(Operation *op, Value lhs, Value rhs, Value offsets, Value result,
                                  bool transposeRhs, bool sumsRows) {
  ArrayRef<int64_t> left = shapeOf(lhs), stack = shapeOf(sumsRows ? result : rhs);
  ArrayRef<int64_t> other = shapeOf(sumsRows ? rhs : result);
  if (left.size() != 2 || other.size() != 2 || stack.size() < 3 || left[0] != other[0] ||
      shapeOf(offsets) != ArrayRef(stack[0] + 1) || (sumsRows && transposeRhs))
    return op->emitOpError() << "needs two matrices with the same rows, and a stack with a matrix "
                             << "for each group of " << offsets.getType();
  std::pair<int64_t, int64_t> matrix(rowsOf(stack.drop_front()), stack.back());
  if (matrix != (transposeRhs ? std::pair(other[1], left[1]) : std::pair(left[1], other[1])))
    return op->emitOpError() << "has matrices of " << matrix.first << " x " << matrix.second
                             << " between rows of " << left[1] << " and of " << other[1];
  Type element = elementOf(lhs), own = elementOf(result);
  if (elementOf(rhs) != element || (sumsRows ? !own.isF32() : own != narrowResultOf(lhs)))
    return op->emitOpError() << "needs operands of one type, and a result of that type, or f32 for "
                             << "sums of rows";
  return success();
}

LogicalResult verifyDispatch(Operation *op, Value ids, ValueRange results) {
  int64_t pairs = typeOf(ids).getNumElements();
  if (typeOf(ids).getRank() != 2 || shapeOf(results[0]) != ArrayRef(pairs) ||
      shapeOf(results[1]) != ArrayRef(pairs) || shapeOf(results[2]) != shapeOf(ids) ||
      typeOf(results[3]).getRank() != 1 || shapeOf(results[3])[0] < 2)
    return op->emitOpError() << "needs a row and a place for each of " << ids.getType()
                             << ", and offsets for at least one expert";
  return success();
}

LogicalResult ExpertsOp::verify() { return verifyExperts(*this); }

LogicalResult ExpertsGradOp::verify() {
  if (getDExtras().size() != getExtras().size())
    return emitOpError() << "needs a gradient for each of its extras";
  return verifyExperts(*this);
}

LogicalResult DispatchOp::verify() { return verifyDispatch(*this, getIds(), getResults()); }

LogicalResult GroupedMatmulOp::verify() {
  if (getInit() && (!getScales().empty() || getInit().getType() != getType()))
    return emitOpError() << "can add only to " << getType() << ", and not in FP8";
  if (failed(verifyScales(*this, getLhs(), getRhs(), getScales(), Scaling::Squares, true,
                          getTransposeRhs())))
    return failure();
  return verifyGroupedMatmul(*this, getLhs(), getRhs(), getOffsets(), getResult(),
                             getTransposeRhs(), getSumsRows());
}

Cost GroupedMatmulOp::getCost() { return matmulCost(getLhs(), getResult(), getMeanRows()); }

/// Experts widen their input by their count a token, if not by their width.
bool GroupedMatmulOp::isSaved(Checkpointing mode) {
  return !getLowRank() && !isCheckpointed(*this, mode, Checkpointing::Selective);
}

bool ExpertsOp::takesBf16(OpOperand &operand) { return &operand != &getWeightsMutable(); }
bool ExpertsOp::givesBf16(OpResult /*result*/) { return true; }

/// Each pair of a token and an expert meets that expert's matrices.
Cost ExpertsOp::getCost() {
  int64_t elements = getGateUp().getType().getNumElements() + getDown().getType().getNumElements();
  return {2.0 * getIds().getType().getNumElements() * elements / shapeOf(getDown())[0]};
}

void ExpertsOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  GraphBuilder &b = sweep.builder;
  sweep.flush();
  auto grad = ExpertsGradOp::create(
      b, getType(), getWeights().getType(), wideType(getGateUp()), wideType(getDown()),
      llvm::map_to_vector(getExtras(), wideType), getHidden(), getIds(), getWeights(), getGateUp(),
      getDown(), getExtras(), getAdaptsGateUpAttr(), getAdapterScaleAttr(), getCapacityAttr(),
      getActivationAttr(), getLimitAttr(), getUpOffsetAttr(), g);
  SmallVector<Value> differentiated(getOperands());
  llvm::erase(differentiated, getIds());
  sweep.addEach(differentiated, grad->getResults());
}

void ExpertsOp::populateShardingRule(ShardingRule &rule) {
  mapExperts(rule, *this);
  rule.results = {rule.operands[0]};
}

void ExpertsGradOp::populateShardingRule(ShardingRule &rule) {
  mapExperts(rule, *this);
  rule.results = rule.operands;
  rule.results.erase(&rule.results[1]);
  rule.operands.push_back(rule.operands[0]);
}

} // namespace lfc::graph
