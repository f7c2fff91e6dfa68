#include "codegen/Expr.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

Value repeatedAs(ExprBuilder &kernel, Value x, Value other) {
  auto vector = dyn_cast<VectorType>(other.getType());
  if (!vector || isa<VectorType>(x.getType()))
    return x;
  return vector::BroadcastOp::create(kernel.ops(), kernel.location(), vector.clone(x.getType()), x);
}

/// Two operands of one type.
struct Pair {
  Pair(ExprBuilder &kernel, Expr first, Expr second) : kernel(kernel) {
    if (first.builder()) {
      a = first.emit(kernel);
      b = second.emit(kernel, a.getType());
    } else {
      b = second.emit(kernel);
      a = first.emit(kernel, b.getType());
    }
    a = repeatedAs(kernel, a, b);
    b = repeatedAs(kernel, b, a);
  }
  Pair(Expr first, Expr second)
      : Pair(first.builder() ? *first.builder() : *second.builder(), first, second) {}

  template <class IntegerOp, class FloatOp = IntegerOp>
  Expr apply() {
    return getElementTypeOrSelf(a).isF32() ? kernel.create<FloatOp>(a, b)
                                           : kernel.create<IntegerOp>(a, b);
  }

  Expr compare(arith::CmpIPredicate forIntegers, arith::CmpFPredicate forFloats) {
    return getElementTypeOrSelf(a).isF32() ? kernel.create<arith::CmpFOp>(forFloats, a, b)
                                           : kernel.create<arith::CmpIOp>(forIntegers, a, b);
  }

  ExprBuilder &kernel;
  Value a, b;
};

template <class Op, class... ResultType>
Expr unary(Expr x, ResultType... type) {
  return x.builder()->create<Op>(type..., x.emit(*x.builder()));
}

template <class Op>
Expr approximate(Expr x) {
  return x.builder()->create<Op>(x.emit(*x.builder()), arith::FastMathFlags::afn);
}

Builder &typesOf(Expr x) { return x.builder()->ops(); }

Type withElement(Type type, Type element) {
  auto vector = dyn_cast<VectorType>(type);
  return vector ? vector.clone(element) : element;
}

} // namespace

SmallVector<int64_t> stridesOf(MemRefType operand) { return operand.getStridesAndOffset().first; }

MemRefType flatten(MemRefType operand) {
  int64_t reach = 1;
  for (auto [size, stride] : llvm::zip_equal(operand.getShape(), stridesOf(operand)))
    reach += (size - 1) * stride;
  return MemRefType::get({reach}, operand.getElementType());
}

Value Expr::emit(ExprBuilder &builder, Type type) const {
  if (const auto *value = std::get_if<Value>(&content))
    return *value;
  OpBuilder &ops = builder.ops();
  TypedAttr number;
  if (const auto *real = std::get_if<float>(&content))
    number = ops.getF32FloatAttr(*real);
  else if (type && type.isF32())
    number = ops.getF32FloatAttr(static_cast<float>(std::get<int64_t>(content)));
  else
    number = ops.getIntegerAttr(type ? type : ops.getIndexType(), std::get<int64_t>(content));
  return arith::ConstantOp::create(ops, builder.location(), number);
}

using IntegerOrder = arith::CmpIPredicate;
using FloatOrder = arith::CmpFPredicate;

Expr operator+(Expr a, Expr b) { return Pair(a, b).apply<arith::AddIOp, arith::AddFOp>(); }
Expr operator-(Expr a, Expr b) { return Pair(a, b).apply<arith::SubIOp, arith::SubFOp>(); }
Expr operator*(Expr a, Expr b) { return Pair(a, b).apply<arith::MulIOp, arith::MulFOp>(); }
Expr operator/(Expr a, Expr b) { return Pair(a, b).apply<arith::DivUIOp, arith::DivFOp>(); }
Expr operator%(Expr a, Expr b) { return Pair(a, b).apply<arith::RemUIOp>(); }
Expr operator&(Expr a, Expr b) { return Pair(a, b).apply<arith::AndIOp>(); }
Expr operator|(Expr a, Expr b) { return Pair(a, b).apply<arith::OrIOp>(); }
Expr operator^(Expr a, Expr b) { return Pair(a, b).apply<arith::XOrIOp>(); }
Expr operator<<(Expr a, Expr b) { return Pair(a, b).apply<arith::ShLIOp>(); }
Expr operator>>(Expr a, Expr b) { return Pair(a, b).apply<arith::ShRUIOp>(); }
Expr operator<(Expr a, Expr b) { return Pair(a, b).compare(IntegerOrder::ult, FloatOrder::OLT); }
Expr operator<=(Expr a, Expr b) { return Pair(a, b).compare(IntegerOrder::ule, FloatOrder::OLE); }
Expr operator==(Expr a, Expr b) { return Pair(a, b).compare(IntegerOrder::eq, FloatOrder::OEQ); }
Expr operator!=(Expr a, Expr b) { return Pair(a, b).compare(IntegerOrder::ne, FloatOrder::UNE); }
Expr min(Expr a, Expr b) { return Pair(a, b).apply<arith::MinUIOp, arith::MinNumFOp>(); }
Expr max(Expr a, Expr b) { return Pair(a, b).apply<arith::MaxUIOp, arith::MaxNumFOp>(); }

Expr select(Expr condition, Expr ifTrue, Expr ifFalse) {
  ExprBuilder &kernel = *condition.builder();
  Pair choices(kernel, ifTrue, ifFalse);
  return kernel.create<arith::SelectOp>(condition.emit(kernel), choices.a, choices.b);
}

Expr multiplyAdd(Expr a, Expr b, Expr c) {
  Pair factors(a, b);
  Value addend = repeatedAs(factors.kernel, c.emit(factors.kernel), factors.a);
  return factors.kernel.create<math::FmaOp>(factors.a, factors.b, addend);
}

Expr fastExp(Expr x) { return approximate<math::ExpOp>(x); }
Expr fastExp2(Expr x) { return approximate<math::Exp2Op>(x); }
Expr fastTanh(Expr x) { return approximate<math::TanhOp>(x); }
Expr naturalLog(Expr x) { return unary<math::LogOp>(x); }
Expr hyperbolicTangent(Expr x) { return unary<math::TanhOp>(x); }
Expr toIndex(Expr word) { return unary<arith::IndexCastUIOp>(word, typesOf(word).getIndexType()); }
Expr toWord(Expr index) { return unary<arith::IndexCastUIOp>(index, typesOf(index).getI32Type()); }
Expr toReal(Expr x) { return unary<arith::UIToFPOp>(toWord(x), typesOf(x).getF32Type()); }

Expr widen(Expr x) {
  Type type = x.emit(*x.builder()).getType(), wide = withElement(type, typesOf(x).getF32Type());
  return type == wide ? x : unary<arith::ExtFOp>(x, wide);
}

ExprBuilder::ExprBuilder(Location location) : opBuilder(location.getContext()), loc(location) {
  loc.getContext()
      ->loadDialect<arith::ArithDialect, math::MathDialect, memref::MemRefDialect, scf::SCFDialect,
                    vector::VectorDialect>();
}

Expr ExprBuilder::load(Value array, Expr index) {
  return create<memref::LoadOp>(array, index.emit(*this));
}

Value ExprBuilder::storable(Value array, Expr value) {
  Type element = getElementTypeOrSelf(array);
  Value stored = value.emit(*this, element.isBF16() ? opBuilder.getF32Type() : element);
  Type type = withElement(stored.getType(), element);
  return stored.getType() == type ? stored : arith::TruncFOp::create(opBuilder, loc, type, stored);
}

void ExprBuilder::store(Value array, Expr index, Expr value) {
  Value stored = storable(array, value);
  memref::StoreOp::create(opBuilder, loc, stored, array, index.emit(*this));
}

SmallVector<Value> ExprBuilder::gather(ArrayRef<Exprs *> variables) {
  SmallVector<Value> values;
  for (Exprs *group : variables)
    for (Expr variable : *group)
      values.push_back(variable.emit(*this));
  return values;
}

void ExprBuilder::scatter(ArrayRef<Exprs *> variables, ValueRange values) {
  size_t next = 0;
  for (Exprs *group : variables)
    for (Expr &variable : *group)
      variable = {*this, values[next++]};
}

void ExprBuilder::loop(Expr begin, Expr end, int64_t step, ArrayRef<Exprs *> variables,
                       function_ref<void(Expr)> body) {
  // One at a time: the order in which arguments are evaluated must not shape the kernel.
  Value lower = begin.emit(*this);
  Value upper = end.emit(*this);
  Value stride = Expr(step).emit(*this);
  auto loop = scf::ForOp::create(opBuilder, loc, lower, upper, stride, gather(variables),
                                 [](OpBuilder &, Location, Value, ValueRange) {});
  opBuilder.setInsertionPointToEnd(loop.getBody());
  scatter(variables, loop.getRegionIterArgs());
  body({*this, loop.getInductionVar()});
  scf::YieldOp::create(opBuilder, loc, gather(variables));
  opBuilder.setInsertionPointAfter(loop);
  scatter(variables, loop.getResults());
}

void ExprBuilder::when(Expr condition, function_ref<void()> body, ArrayRef<Exprs *> variables) {
  SmallVector<Value> before = gather(variables);
  auto branch = scf::IfOp::create(opBuilder, loc, ValueRange(before).getTypes(),
                                  condition.emit(*this), /*addThenBlock=*/true,
                                  /*addElseBlock=*/!before.empty());
  opBuilder.setInsertionPointToEnd(branch.thenBlock());
  body();
  scf::YieldOp::create(opBuilder, loc, gather(variables));
  if (!before.empty()) {
    opBuilder.setInsertionPointToEnd(branch.elseBlock());
    scf::YieldOp::create(opBuilder, loc, before);
  }
  opBuilder.setInsertionPointAfter(branch);
  scatter(variables, branch.getResults());
}

} // namespace lfc::codegen
