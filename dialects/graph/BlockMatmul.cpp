// `graph.block_matmul` and its gradient.

#include "dialects/graph/ReverseSweep.h"
#include "dialects/graph/Sharding.h"

using namespace mlir;

namespace lfc::graph {
namespace {

template <typename Op>
int64_t blockCount(Op op) {
  return shapeOf(op.getInput())[2] / shapeOf(op.getWeight())[1];
}

template <typename Op>
LogicalResult verifyBlockMatmul(Op op, Value output) {
  ArrayRef<int64_t> input = shapeOf(op.getInput()), weight = shapeOf(op.getWeight());
  if (input.size() != 3 || weight.size() != 2 || weight[1] == 0 || input[2] % weight[1] != 0 ||
      input[2] == 0 || weight[0] % blockCount(op) != 0 ||
      shapeOf(output) != ArrayRef<int64_t>{input[0], input[1], weight[0]})
    return op.emitOpError() << "cannot multiply " << op.getInput().getType() << " by blocks of "
                            << op.getWeight().getType() << ", and give " << output.getType();
  return success();
}

/// The input, the weight and the output.
template <typename Op>
SmallVector<TensorMapping, 3> mapBlockMatmul(ShardingRule &rule, Op op) {
  ArrayRef<int64_t> input = shapeOf(op.getInput()), weight = shapeOf(op.getWeight());
  DimMapping batch = rule.factor(input[0]), sequence = rule.factor(input[1]);
  DimMapping k = rule.factor(weight[1], Axes());
  const unsigned blocks = rule.factor(blockCount(op)).front();
  DimMapping outputs = {blocks, rule.factor(weight[0] / blockCount(op), Axes()).front()};
  return {TensorMapping{{batch, sequence, {blocks, k.front()}}}, TensorMapping{{outputs, k}},
          TensorMapping{{batch, sequence, outputs}}};
}

Cost blockMatmulCost(Value input, Value weight) {
  return {2.0 * rowsOf(shapeOf(input)) * typeOf(weight).getNumElements()};
}

} // namespace

LogicalResult BlockMatmulOp::verify() { return verifyBlockMatmul(*this, getResult()); }
LogicalResult BlockMatmulGradOp::verify() { return verifyBlockMatmul(*this, getDResult()); }

Cost BlockMatmulOp::getCost() { return blockMatmulCost(getInput(), getWeight()); }
Cost BlockMatmulGradOp::getCost() { return {2 * blockMatmulCost(getInput(), getWeight()).flops}; }

void BlockMatmulOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  sweep.flush();
  auto grad = BlockMatmulGradOp::create(sweep.builder, getInput().getType(), wideType(getWeight()),
                                        getInput(), getWeight(), g.to(elementOf(getInput())));
  sweep.addEach(getOperands(), grad->getResults());
}

void BlockMatmulOp::populateShardingRule(ShardingRule &rule) {
  rule.operands = mapBlockMatmul(rule, *this);
  rule.results = {rule.operands.pop_back_val()};
}

void BlockMatmulGradOp::populateShardingRule(ShardingRule &rule) {
  rule.operands = mapBlockMatmul(rule, *this);
  rule.results = {rule.operands[0], rule.operands[1]};
}

SmallVector<Value> BlockMatmulOp::expand(GraphBuilder &b, const DeviceMesh & /*mesh*/) {
  const int64_t blocks = blockCount(*this);
  auto inputs = b(getInput()).splitEvenly(2, blocks);
  SmallVector<Tensor> outputs;
  for (auto [x, weight] : llvm::zip_equal(inputs, b(getWeight()).splitEvenly(0, blocks)))
    outputs.push_back(matmul(x, weight, {.transposeRhs = true}));
  return {concat(outputs, 2)};
}

SmallVector<Value> BlockMatmulGradOp::expand(GraphBuilder &b, const DeviceMesh & /*mesh*/) {
  const int64_t blocks = blockCount(*this);
  auto dOutputs = b(getDResult()).splitEvenly(2, blocks);
  SmallVector<Tensor> dInputs, dWeights;
  for (auto [g, weight] : llvm::zip_equal(dOutputs, b(getWeight()).splitEvenly(0, blocks)))
    dInputs.push_back(matmul(g, weight));
  Tensor dInput = concat(dInputs, 2);
  b.phase = Phase::WeightGradient;
  for (auto [g, x] : llvm::zip_equal(dOutputs, b(getInput()).splitEvenly(2, blocks)))
    dWeights.push_back(matmul(g, x, {.transposeLhs = true, .element = b.getF32Type()}));
  return {dInput, concat(dWeights, 0)};
}

} // namespace lfc::graph
