// `graph.logits`, `graph.loss_head` and its gradient.

#include "dialects/graph/HeadProjection.h"
#include "dialects/graph/ReverseSweep.h"
#include "dialects/graph/Sharding.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace lfc::graph {
namespace {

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
  if (ValueRange teacher = op.getTeacher(); !teacher.empty()) {
    if (teacher.size() < 2 || teacher.size() > 3 || shapeOf(teacher[1]).empty() ||
        shapeOf(teacher[1])[0] != shapeOf(weight)[0] ||
        (teacher.size() == 3 && shapeOf(teacher[2]) != shapeOf(weight).take_front()))
      return op->emitOpError()
             << "needs a teacher's hidden states, and its weight and any bias with "
             << shapeOf(weight)[0] << " rows";
    if (failed(verifyLookUp(op, teacher[1], targets, teacher[0])))
      return failure();
  }
  return verifyHead(op);
}

/// A body sees one token, so whatever has another shape than these two would need others.
LogicalResult verifyLossBody(Operation *head, int64_t vocabulary, bool hasTeacher) {
  Block &body = head->getRegion(0).front();
  SmallVector<Type> needed = lossArgumentTypes(head->getContext(), vocabulary, hasTeacher);
  auto yield = dyn_cast<YieldOp>(body.getTerminator());
  if (!llvm::equal(body.getArgumentTypes(), needed) || !yield ||
      !llvm::equal(yield.getOperandTypes(), ArrayRef(needed[LossArgument::Lse])))
    return head->emitOpError() << "needs a body that takes one token's logits, log-sum-exp, target "
                               << "and its log-probability (" << needed << ") and yields "
                               << needed[LossArgument::Lse];
  for (Operation &op : body.without_terminator()) {
    bool isLiteral = isa<arith::ConstantOp>(op) && isa<SplatElementsAttr>(op.getAttr("value"));
    bool isElementwise = op.hasTrait<OpTrait::Elementwise>() && isa<DerivativeOpInterface>(op);
    if (!(isLiteral || isElementwise || isa<IotaOp, BroadcastOp, ReduceOp>(op)) ||
        !op.getDiscardableAttrDictionary().empty())
      return op.emitOpError()
             << "cannot be part of a loss, which holds elementwise ops, splat "
             << "literals, iotas, broadcasts and reductions, with no layer or phase";
    for (Type type : op.getResultTypes())
      if (auto tensor = dyn_cast<ShapedType>(type);
          !isModelTensor(type) ||
          (tensor.getRank() > 0 && tensor.getShape() != ArrayRef(vocabulary)))
        return op.emitOpError() << "has " << type << ", but a loss sees one token: its tensors are "
                                << "scalars or vectors of " << vocabulary << ", of f32, i32 or i1";
  }
  return success();
}

/// Two matrices with the rows of the hidden states and of the weight, and with columns that are
/// whole.
SmallVector<TensorMapping> mapFactors(const ShardingRule &rule) {
  SmallVector<TensorMapping> factors(ArrayRef(rule.operands).take_front(2));
  for (TensorMapping &each : factors)
    each.dimensions.back().clear();
  return factors;
}

/// A bias goes with the weight's rows, and an adapter's factors with the two that they are like.
template <typename Op>
SmallVector<TensorMapping> mapHeadOthers(ShardingRule &rule, Op op) {
  SmallVector<TensorMapping> others;
  if (op.getBias())
    others.push_back({{rule.operands[1].dimensions[0]}});
  if (!op.getAdapter().empty())
    others.append(mapFactors(rule));
  llvm::append_range(rule.operands, others);
  return others;
}

template <typename Op>
void mapScaleAndTeacher(ShardingRule &rule, Op op) {
  if (op.getScale())
    rule.operands.push_back(rule.wholly(op.getScale()));
  if (!op.getTeacher().empty())
    llvm::append_range(rule.operands, mapFactors(rule));
  if (op.getTeacher().size() == 3)
    rule.operands.push_back({{rule.operands[1].dimensions[0]}});
}

/// A softmax needs finished logits, so the hidden dimension stays whole.
std::array<TensorMapping, 3> mapLossHead(ShardingRule &rule, Value weight, Value targets) {
  std::array<TensorMapping, 3> uses = rule.lookUp(weight, targets);
  rule.factors[uses[0].dimensions.back().front()].fixed = Axes();
  return uses;
}

template <typename Op>
Cost headCost(Op op) {
  return {2.0 * op.getHidden().getType().getNumElements() * shapeOf(op.getWeight())[0]};
}

} // namespace

SmallVector<Type> lossArgumentTypes(MLIRContext *context, int64_t vocabulary, bool hasTeacher) {
  auto scalar = RankedTensorType::get({}, Float32Type::get(context));
  SmallVector<Type> types = {scalar.clone(ArrayRef(vocabulary)), scalar,
                             scalar.clone(IntegerType::get(context, 32)), scalar};
  if (hasTeacher)
    types.push_back(scalar.clone(ArrayRef(vocabulary)));
  return types;
}

LogicalResult LogitsOp::verify() {
  ArrayRef<int64_t> hidden = shapeOf(getHidden()), weight = shapeOf(getWeight());
  if (hidden.empty() || weight.size() != 2 || weight[1] != hidden.back() ||
      getType().getRank() == 0 || shapeOf(*this).drop_back() != hidden.drop_back() ||
      (shapeOf(*this).back() > weight[0] && !(*this)->hasAttr("dist.block_of")))
    return emitOpError() << "cannot make " << getType() << " from " << getHidden().getType()
                         << " and " << getWeight().getType();
  return verifyHead(*this);
}

LogicalResult LossHeadOp::verify() { return verifyLossHead(*this, getResult()); }
LogicalResult LossHeadOp::verifyRegions() {
  return verifyLossBody(*this, getVocabulary(), !getTeacher().empty());
}
LogicalResult LossHeadGradOp::verifyRegions() {
  return verifyLossBody(*this, getVocabulary(), !getTeacher().empty());
}

void LossHeadOp::getAsmBlockArgumentNames(Region &body, OpAsmSetValueNameFn setName) {
  for (auto [argument, name] :
       llvm::zip(body.getArguments(),
                 std::array{"logits", "logsumexp", "target", "log_prob", "teacher_logits"}))
    setName(argument, name);
}

LogicalResult LossHeadGradOp::verify() {
  if (getDOthers().size() != (getBias() ? 1 : 0) + getAdapter().size())
    return emitOpError()
           << "needs a gradient for a bias and for an adapter's factors, and no other";
  return verifyLossHead(*this, getDResult());
}

bool LogitsOp::takesBf16(OpOperand & /*operand*/) { return true; }
bool LogitsOp::givesBf16(OpResult /*result*/) { return false; }
Cost LogitsOp::getCost() { return headCost(*this); }

bool LossHeadOp::takesBf16(OpOperand &operand) { return operand.get() != getScale(); }
bool LossHeadOp::givesBf16(OpResult /*result*/) { return false; }

Cost LossHeadOp::getCost() {
  Cost cost = headCost(*this);
  if (!getTeacher().empty())
    cost.flops += 2.0 * typeOf(getTeacher()[0]).getNumElements() * shapeOf(getWeight())[0];
  return cost;
}

void LogitsOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  HeadProjection projection(sweep.builder, *this);
  SmallVector<Tensor, 2> rows = rowsOfHead(sweep.builder, *this);
  projection.forward(rows, g.element()); // unused, but for a softcap's slope
  g = zeroPadded(g, g.rank() - 1, shapeOf(getWeight())[0]);
  sweep.addEach(getOperands(), projection.gradients(projection.backward(rows, g)));
}

void LossHeadOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  GraphBuilder &b = sweep.builder;
  SmallVector<Value> differentiated = {getHidden(), getWeight()};
  llvm::append_range(differentiated,
                     getOperands().slice(3, (getBias() ? 1 : 0) + getAdapter().size()));
  SmallVector<Type> others;
  for (Value other : ArrayRef(differentiated).drop_front(2))
    others.push_back(other.getDefiningOp<WeightOp>() ? wideType(other) : other.getType());
  auto grad = LossHeadGradOp::create(b, getHidden().getType(), wideType(getWeight()), others,
                                     getHidden(), getWeight(), getTargets(), g, getBias(),
                                     getAdapter(), getScale(), getTeacher(), getVocabulary(),
                                     getSettingsAttr(), getTeacherSettingsAttr());
  IRMapping mapping;
  getBody().cloneInto(&grad.getBody(), mapping);
  sweep.addEach(differentiated, grad->getResults());
}

void LogitsOp::populateShardingRule(ShardingRule &rule) {
  TensorMapping hidden = rule.freely(getHidden());
  hidden.dimensions.back().clear();
  rule.operands = {hidden, TensorMapping{{rule.factor(shapeOf(getWeight())[0]), {}}}};
  rule.results = {{.dimensions = hidden.dimensions, .isFinished = true}};
  mapHeadOthers(rule, *this);
}

void LossHeadOp::populateShardingRule(ShardingRule &rule) {
  auto [weight, targets, hidden] = mapLossHead(rule, getWeight(), getTargets());
  rule.operands = {hidden, weight, targets};
  rule.results = {{.dimensions = targets.dimensions, .isFinished = true}};
  mapHeadOthers(rule, *this);
  mapScaleAndTeacher(rule, *this);
}

void LossHeadGradOp::populateShardingRule(ShardingRule &rule) {
  auto [weight, targets, hidden] = mapLossHead(rule, getWeight(), getTargets());
  rule.operands = {hidden, weight, targets, targets};
  rule.results = {hidden, weight};
  llvm::append_range(rule.results, mapHeadOthers(rule, *this));
  mapScaleAndTeacher(rule, *this);
}

} // namespace lfc::graph
