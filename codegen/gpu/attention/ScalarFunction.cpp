#include "codegen/gpu/attention/ScalarFunction.h"

#include "dialects/graph/ReverseSweep.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace lfc::codegen {

FailureOr<ScalarFunction> ScalarFunction::withDerivative() const {
  OwningOpRef<func::FuncOp> copy = function->get().clone();
  Block &block = copy->front();
  Operation *exit = block.getTerminator();
  graph::GraphBuilder b(exit);
  graph::Tensor argument = b(block.getArgument(0)), result = b(exit->getOperand(0));
  graph::ReverseSweep sweep(b, block, argument);
  sweep.add(result, [&] { return result.filled(1); });
  if (failed(sweep.run()))
    return failure();
  graph::Tensor derivative = sweep.gradientOf(argument);
  exit->insertOperands(exit->getNumOperands(), derivative ? derivative : argument.filled(0));
  copy->setType(b.getFunctionType(block.getArgumentTypes(), exit->getOperandTypes()));
  return ScalarFunction(std::move(copy));
}

Exprs InlineCalls::operator()(ArrayRef<Expr> arguments) {
  Block &body = function.body();
  IRMapping values;
  for (auto [formal, actual] : llvm::zip_equal(body.getArguments(), arguments))
    if (!formal.use_empty())
      values.map(formal, actual.emit(kernel, graph::elementOf(formal)));
  auto mapped = [&](Value value) { return values.lookup(value); };
  for (Operation &op : body.without_terminator()) {
    auto operands = llvm::map_to_vector<3>(op.getOperands(), mapped);
    Value &result = emitted[{&op, operands}];
    if (!result)
      result = emit(op, operands);
    values.map(op.getResult(0), result);
  }
  Exprs results;
  for (Value result : body.getTerminator()->getOperands())
    results.emplace_back(kernel, mapped(result));
  return results;
}

Value InlineCalls::emit(Operation &op, ArrayRef<Value> operands) {
  OpBuilder &ops = kernel.ops();
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return arith::ConstantOp::create(
        ops, kernel.location(),
        cast<TypedAttr>(cast<DenseElementsAttr>(constant.getValue()).getSplatValue<Attribute>()));
  Operation *scalar = ops.clone(op);
  scalar->setLoc(kernel.location());
  scalar->setOperands(operands);
  scalar->setDiscardableAttrs(ops.getDictionaryAttr({}));
  scalar->getResult(0).setType(graph::elementOf(op.getResult(0)));
  if (auto real = dyn_cast<arith::ArithFastMathInterface>(scalar))
    scalar->setAttr(real.getFastMathAttrName(), ops.getAttr<arith::FastMathFlagsAttr>(flags));
  return scalar->getResult(0);
}

} // namespace lfc::codegen
