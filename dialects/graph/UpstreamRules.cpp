// The rules of `arith` and `math` on tensors, which are all elementwise. Where a function has a
// kink, its derivative there is PyTorch's.

#include "dialects/graph/ReverseSweep.h"
#include "dialects/graph/Sharding.h"

#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace mlir;

namespace lfc::graph {
namespace {

Tensor signOf(Tensor x) {
  Tensor zero = x.filled(0);
  return select(less(x, zero), x.filled(-1), keepWhere(less(zero, x), x.filled(1)));
}

Tensor erfSlope(Tensor x) {
  return (-(x * x)).apply<math::ExpOp>() * (2 * std::numbers::inv_sqrtpi);
}

/// The gradient of an op's operand, given its result's; null if there is no rule.
Tensor operandGradient(Operation *op, unsigned operand, Tensor g) {
  using namespace math;
  using std::numbers::ln10, std::numbers::ln2;
  GraphBuilder &b = g.getBuilder();
  auto at = [&](unsigned number) { return b(op->getOperand(number)); };
  Tensor x = at(operand), y = b(op->getResult(0));
  return TypeSwitch<Operation *, Tensor>(op)
      .Case<arith::AddFOp, arith::ExtFOp, arith::TruncFOp>([&](auto) { return g; })
      .Case([&](arith::SubFOp) { return operand == 0 ? g : -g; })
      .Case([&](arith::NegFOp) { return -g; })
      .Case([&](arith::MulFOp) { return g * at(1 - operand); })
      .Case([&](arith::DivFOp) { return operand == 0 ? g / at(1) : -g * y / x; })
      .Case([&](arith::RemFOp) { return operand == 0 ? g : g * ((y - at(0)) / x); })
      .Case([&](arith::SelectOp) {
        Tensor zero = g.filled(0);
        return operand == 1 ? select(at(0), g, zero) : select(at(0), zero, g);
      })
      .Case<arith::MaximumFOp, arith::MinimumFOp, arith::MaxNumFOp, arith::MinNumFOp>([&](auto) {
        Tensor isTie = equal(at(0), at(1)), isChosen = equal(x, y);
        return keepWhere(isChosen, select(isTie, g * 0.5, g));
      })
      .Case([&](ClampFOp) {
        Tensor isInside = equal(at(0), y), zero = g.filled(0);
        return operand == 0 ? select(isInside, g, zero)
                            : select(isInside, zero, keepWhere(equal(x, y), g));
      })
      .Case<CeilOp, FloorOp, RoundOp, RoundEvenOp, TruncOp>([&](auto) { return g.filled(0); })
      .Case([&](AbsFOp) { return g * signOf(x); })
      .Case([&](CopySignOp) {
        Tensor sign = signOf(x);
        return operand == 0 ? g * sign * signOf(y) : g.filled(0);
      })
      .Case([&](FmaOp) { return operand == 2 ? g : g * at(1 - operand); })
      .Case([&](ExpOp) { return g * y; })
      .Case([&](Exp2Op) { return g * (y * ln2); })
      .Case([&](ExpM1Op) { return g * (y + 1); })
      .Case([&](LogOp) { return g / x; })
      .Case([&](Log2Op) { return g / (x * ln2); })
      .Case([&](Log10Op) { return g / (x * ln10); })
      .Case([&](Log1pOp) { return g / (x + 1); })
      .Case([&](SqrtOp) { return g * 0.5 / y; })
      .Case([&](RsqrtOp) { return g * (y * y * y * -0.5); })
      .Case([&](CbrtOp) { return g / (y * y * 3); })
      .Case([&](PowFOp) { // 0^-1 and log(0) must not spoil a slope of zero
        Tensor zero = g.filled(0), isFlat = equal(at(1 - operand), zero);
        Tensor slope =
            operand == 0 ? at(1) * b(PowFOp::create(b, x, at(1) + -1)) : y * at(0).apply<LogOp>();
        return select(isFlat, zero, g * slope);
      })
      .Case([&](FPowIOp) {
        Tensor power = at(1), isFlat = equal(power, power.filled(0));
        Tensor lower = b(FPowIOp::create(b, x, power + -1));
        Tensor slope = power.to(x.element()) * lower, zero = g.filled(0);
        return select(isFlat, zero, g * slope);
      })
      .Case([&](SinOp) { return g * x.apply<CosOp>(); })
      .Case([&](CosOp) { return g * -x.apply<SinOp>(); })
      .Case([&](TanOp) { return g * (y * y + 1); })
      .Case([&](AsinOp) { return g * (1 - x * x).apply<RsqrtOp>(); })
      .Case([&](AcosOp) { return g * -(1 - x * x).apply<RsqrtOp>(); })
      .Case([&](AtanOp) { return g / (x * x + 1); })
      .Case([&](Atan2Op) {
        Tensor other = at(1 - operand), square = x * x;
        Tensor slope = other / (square + other * other);
        return g * (operand == 0 ? slope : -slope);
      })
      .Case([&](SinhOp) { return g * x.apply<CoshOp>(); })
      .Case([&](CoshOp) { return g * x.apply<SinhOp>(); })
      .Case([&](TanhOp) { return g * (1 - y * y); })
      .Case([&](AsinhOp) { return g * (x * x + 1).apply<RsqrtOp>(); })
      .Case([&](AcoshOp) { return g * (x * x + -1).apply<RsqrtOp>(); })
      .Case([&](AtanhOp) { return g / (1 - x * x); })
      .Case([&](ErfOp) { return g * erfSlope(x); })
      .Case([&](ErfcOp) { return g * -erfSlope(x); })
      .Default([](Operation *) { return Tensor(); });
}

struct UpstreamDerivative : DerivativeOpInterface::FallbackModel<UpstreamDerivative> {
  static void differentiate(Operation *op, ReverseSweep &sweep) {
    Tensor g = sweep.gradientOf(op->getResult(0));
    bool known = op->getNumResults() == 1;
    for (OpOperand &operand : op->getOpOperands())
      sweep.add(operand.get(), [&] {
        Tensor gradient = known ? operandGradient(op, operand.getOperandNumber(), g) : Tensor();
        known = static_cast<bool>(gradient);
        return known ? gradient : sweep.builder(operand.get());
      });
    if (!known)
      sweep.refuse(op);
  }
};

struct UpstreamSharding : ShardingRuleOpInterface::FallbackModel<UpstreamSharding> {
  static void populateShardingRule(Operation *op, ShardingRule &rule) {
    populateElementwiseRule(op, rule);
    rule.isLinear =
        isa<arith::AddFOp, arith::SubFOp, arith::NegFOp, arith::ExtFOp, arith::TruncFOp>(op) ||
        matchPattern(op, m_AnyZeroFloat());
  }

  static Value localize(Operation *op, GraphBuilder & /*b*/, const DeviceMesh & /*mesh*/) {
    if (auto constant = dyn_cast<arith::ConstantOp>(op))
      constant.setValueAttr(
          cast<DenseElementsAttr>(constant.getValue()).resizeSplat(typeOf(constant)));
    return nullptr;
  }
};

struct UpstreamPrecision : PrecisionOpInterface::FallbackModel<UpstreamPrecision> {
  static bool takesBf16(Operation * /*op*/, OpOperand & /*operand*/) { return false; }
  static bool givesBf16(Operation * /*op*/, OpResult /*result*/) { return false; }
  static bool commutesWithRounding(Operation * /*op*/) { return false; }
};

struct UpstreamRecompute : RecomputeOpInterface::FallbackModel<UpstreamRecompute> {
  static bool isSaved(Operation * /*op*/, Checkpointing /*mode*/) { return false; }
};

struct UpstreamCost : CostOpInterface::FallbackModel<UpstreamCost> {
  static Cost getCost(Operation * /*op*/) { return {}; }
};

struct UpstreamDecode : DecodeOpInterface::FallbackModel<UpstreamDecode> {
  static DecodeKind getDecodeKind(Operation * /*op*/) { return DecodeKind::None; }
  static SmallVector<Value> decode(Operation * /*op*/, DecodeState & /*state*/) { return {}; }
};

} // namespace

void attachUpstreamRules(MLIRContext *context) {
  for (RegisteredOperationName name : context->getRegisteredOperations())
    if (isa<arith::ArithDialect, math::MathDialect>(name.getDialect()) &&
        (name.hasTrait<OpTrait::Elementwise>() || name.hasTrait<OpTrait::ConstantLike>()))
      name.attachInterface<UpstreamDerivative, UpstreamSharding, UpstreamPrecision,
                           UpstreamRecompute, UpstreamCost, UpstreamDecode>();
}

} // namespace lfc::graph
