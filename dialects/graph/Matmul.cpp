// `graph.matmul` and `graph.batch_matmul`.

#include "dialects/graph/Fusion.h"
#include "dialects/graph/ReverseSweep.h"
#include "dialects/graph/Sharding.h"

using namespace mlir;

namespace lfc::graph {
namespace {

void mapPair(ShardingRule &rule, MutableArrayRef<DimMapping> first,
             MutableArrayRef<DimMapping> second) {
  bool alike = llvm::equal(first, second, [&](const DimMapping &a, const DimMapping &b) {
    return rule.factors[a.front()].size == rule.factors[b.front()].size;
  });
  if (alike)
    llvm::copy(first, second.begin());
  else
    for (const DimMapping &dimension : llvm::concat<DimMapping>(first, second))
      rule.factors[dimension.front()].fixed = Axes();
}

LogicalResult verifyContraction(Operation *op, Value lhs, bool transposeLhs, Value rhs,
                                bool transposeRhs, Value result, size_t batchRank) {
  auto matrix = [&](Value value, bool transposed) {
    ArrayRef<int64_t> shape = shapeOf(value).drop_front(batchRank);
    int64_t rows = rowsOf(shape), columns = columnsOf(shape);
    return transposed ? std::pair(columns, rows) : std::pair(rows, columns);
  };
  auto [m, k] = matrix(lhs, transposeLhs);
  auto [rhsK, n] = matrix(rhs, transposeRhs);
  if (k != rhsK || matrix(result, false) != std::pair(m, n))
    return op->emitOpError() << "multiplies " << m << " x " << k << " by " << rhsK << " x " << n
                             << " into " << result.getType();
  return success();
}

} // namespace

LogicalResult verifyMatmul(Operation *op, Value lhs, bool transposeLhs, Value rhs,
                           bool transposeRhs, Value bias, Value result) {
  if (failed(verifyContraction(op, lhs, transposeLhs, rhs, transposeRhs, result, 0)))
    return failure();
  if (elementOf(lhs) != elementOf(rhs) ||
      (elementOf(result) != narrowResultOf(lhs) && !elementOf(result).isF32()))
    return op->emitOpError() << "needs operands of one type, and a result of that type or f32";
  if (bias && (shapeOf(bias) != ArrayRef(columnsOf(shapeOf(result))) ||
               elementOf(bias) != elementOf(result)))
    return op->emitOpError() << "adds a bias of " << bias.getType() << " to " << result.getType();
  return success();
}

Cost matmulCost(Value lhs, Value result, std::optional<int64_t> rows) {
  int64_t elements = rows ? *rows * columnsOf(shapeOf(lhs)) : typeOf(lhs).getNumElements();
  return {2.0 * elements * columnsOf(shapeOf(result))};
}

LogicalResult MatmulOp::verify() {
  if (shapeOf(getLhs()).empty() || shapeOf(getRhs()).empty() || getType().getRank() == 0)
    return emitOpError() << "needs a dimension in each operand and in its result";
  if (getInit() && getInit().getType() != getType())
    return emitOpError() << "adds " << getInit().getType() << " to " << getType();
  if (failed(verifyScales(*this, getLhs(), getRhs(), getScales(), getScaling(), false,
                          !getTransposeLhs() && getTransposeRhs())))
    return failure();
  return verifyMatmul(*this, getLhs(), getTransposeLhs(), getRhs(), getTransposeRhs(), getBias(),
                      getResult());
}

bool MatmulOp::takesBf16(OpOperand & /*operand*/) { return !getExact(); }
bool MatmulOp::givesBf16(OpResult /*result*/) { return !getExact(); }
Cost MatmulOp::getCost() { return matmulCost(getLhs(), getResult()); }

/// Selective checkpointing drops what is larger than the rank's own input, before any gather.
bool MatmulOp::isSaved(Checkpointing mode) {
  Value input = getLhs();
  while (input.getDefiningOp() && input.getDefiningOp()->hasTrait<traits::Collective>())
    input = input.getDefiningOp()->getOperand(0);
  bool widens = getType().getNumElements() > typeOf(input).getNumElements();
  return !isCheckpointed(*this, mode, widens ? Checkpointing::Selective : Checkpointing::Full);
}

/// A weight's gradient waits until the elementwise work that follows the input's is done. That
/// work recomputes the matmul's input anyway, so one kernel serves both.
void MatmulOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  GraphBuilder &b = sweep.builder;
  Tensor lhs = b(getLhs()), rhs = b(getRhs());
  bool transposeLhs = getTransposeLhs(), transposeRhs = getTransposeRhs();
  if (getBias())
    sweep.add(getBias(), [&] {
      return g.widened().reduce(ReduceKind::Sum, llvm::to_vector(llvm::seq(g.rank() - 1)));
    });
  if (getInit())
    sweep.add(getInit(), [&] { return g; });
  g = g.to(lhs.element());
  sweep.flush();

  sweep.add(lhs, [&] {
    return (transposeLhs ? matmul(rhs, g, {transposeRhs, true})
                         : matmul(g, rhs, {false, !transposeRhs}))
        .reshape(lhs.shape());
  });
  bool isWeight = rhs.getDefiningOp<WeightOp>();
  Type element = isWeight ? b.getF32Type() : rhs.element();
  sweep.addLater(rhs, [=] {
    return (transposeRhs ? matmul(g, lhs, {true, transposeLhs, {}, {}, element})
                         : matmul(lhs, g, {!transposeLhs, false, {}, {}, element}))
        .reshape(rhs.shape());
  });
  if (!isWeight)
    sweep.flush();
}

/// Leading dimensions pair off one by one. Where they do not, they cannot be cut.
void MatmulOp::populateShardingRule(ShardingRule &rule) {
  rule.scatters = true;
  TensorMapping lhs = rule.freely(getLhs()), rhs = rule.freely(getRhs()),
                result = rule.freely(*this);
  auto rows = [](TensorMapping &use) { return MutableArrayRef(use.dimensions).drop_back(); };
  auto columns = [](TensorMapping &use) { return MutableArrayRef(use.dimensions).take_back(); };
  bool left = getTransposeLhs(), right = getTransposeRhs();
  mapPair(rule, left ? rows(lhs) : columns(lhs), right ? columns(rhs) : rows(rhs));
  mapPair(rule, left ? columns(lhs) : rows(lhs), rows(result));
  mapPair(rule, right ? rows(rhs) : columns(rhs), columns(result));
  rule.operands = {lhs, rhs};
  if (getBias())
    rule.operands.push_back({{result.dimensions.back()}, true});
  if (getInit())
    rule.operands.push_back({result.dimensions, true});
  rule.results = {result};
}

LogicalResult verifyBatchMatmul(Operation *op, Value lhs, bool transposeLhs, Value rhs,
                                bool transposeRhs, Value addend, Value result, bool symmetric) {
  for (Value value : {lhs, rhs, result})
    if (typeOf(value).getRank() != 3 || shapeOf(value)[0] != shapeOf(lhs)[0] ||
        elementOf(value) != elementOf(lhs))
      return op->emitOpError() << "needs equally many matrices of one element type";
  if (failed(verifyContraction(op, lhs, transposeLhs, rhs, transposeRhs, result, 1)))
    return failure();
  if (symmetric && shapeOf(result)[1] != shapeOf(result)[2])
    return op->emitOpError() << "is symmetric, but its result is not square";
  if (addend && (shapeOf(addend) != shapeOf(result) || elementOf(addend) != elementOf(result)))
    return op->emitOpError() << "adds " << addend.getType() << " to " << result.getType();
  return success();
}

LogicalResult BatchMatmulOp::verify() {
  return verifyBatchMatmul(*this, getLhs(), getTransposeLhs(), getRhs(), getTransposeRhs(),
                           getAddend(), getResult(), getSymmetric());
}

Cost BatchMatmulOp::getCost() { return matmulCost(getLhs(), getResult()); }

void BatchMatmulOp::differentiate(ReverseSweep &sweep) {
  GraphBuilder &b = sweep.builder;
  Tensor g = sweep.gradientOf(getResult());
  Value lhs = getLhs(), rhs = getRhs();
  bool left = getTransposeLhs(), right = getTransposeRhs();
  auto multiply = [&](Value like, Value x, bool transposeX, Value y, bool transposeY) {
    return b(BatchMatmulOp::create(b, like.getType(), x, y, nullptr, transposeX, transposeY,
                                   getScaleAttr(), nullptr));
  };
  sweep.add(lhs, [&] {
    return left ? multiply(lhs, rhs, right, g, true) : multiply(lhs, g, false, rhs, !right);
  });
  sweep.add(rhs, [&] {
    return right ? multiply(rhs, g, true, lhs, left) : multiply(rhs, lhs, !left, g, false);
  });
  if (getAddend())
    sweep.add(getAddend(), [&] {
      return getAddendScale() ? g.widened() * getAddendScaleAttr().getValueAsDouble() : g;
    });
}

/// A gradient that is multiplied by a weight may stay an unfinished sum.
void BatchMatmulOp::populateShardingRule(ShardingRule &rule) {
  TensorMapping result = rule.freely(*this);
  DimMapping depth = rule.factor(shapeOf(getLhs())[getTransposeLhs() ? 1 : 2]);
  rule.operands = rule.results = {result};
  rule.operands.push_back(result);
  rule.operands[0].dimensions[2] = rule.operands[1].dimensions[1] = depth;
  for (auto [use, value, transposed] :
       llvm::zip(rule.operands, getOperands(), std::array{getTransposeLhs(), getTransposeRhs()})) {
    if (transposed)
      std::swap(use.dimensions[1], use.dimensions[2]);
    use.isCoefficient = sourceOf(value) && sourceOf(value).getDefiningOp<WeightOp>();
  }
  rule.isLinear = !getAddend() && rule.operands[0].isCoefficient != rule.operands[1].isCoefficient;
  if (getAddend())
    rule.operands.push_back({result.dimensions, true});
}

} // namespace lfc::graph
