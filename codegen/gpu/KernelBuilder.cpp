#include "codegen/gpu/KernelBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

/// Two operands of one type.
struct Pair {
  Pair(KernelBuilder &kernel, Expr first, Expr second) : kernel(kernel) {
    if (first.builder()) {
      a = first.emit(kernel);
      b = second.emit(kernel, a.getType());
    } else {
      b = second.emit(kernel);
      a = first.emit(kernel, b.getType());
    }
  }
  Pair(Expr first, Expr second)
      : Pair(first.builder() ? *first.builder() : *second.builder(), first, second) {}

  template <class IntegerOp, class FloatOp = IntegerOp>
  Expr apply() {
    return a.getType().isF32() ? kernel.create<FloatOp>(a, b) : kernel.create<IntegerOp>(a, b);
  }

  Expr compare(arith::CmpIPredicate forIntegers, arith::CmpFPredicate forFloats) {
    return a.getType().isF32() ? kernel.create<arith::CmpFOp>(forFloats, a, b)
                               : kernel.create<arith::CmpIOp>(forIntegers, a, b);
  }

  KernelBuilder &kernel;
  Value a, b;
};

/// From an operand's first element to its last.
MemRefType flatten(MemRefType operand) {
  int64_t reach = 1;
  for (auto [size, stride] : llvm::zip_equal(operand.getShape(), stridesOf(operand)))
    reach += (size - 1) * stride;
  return MemRefType::get({reach}, operand.getElementType());
}

template <class Op, class... ResultType>
Expr unary(Expr x, ResultType... type) {
  return x.builder()->create<Op>(type..., x.emit(*x.builder()));
}

template <class Op>
Expr approximate(Expr x) {
  return x.builder()->create<Op>(x.emit(*x.builder()), arith::FastMathFlags::afn);
}

Builder &typesOf(Expr x) { return x.builder()->ops(); }

llvm::MaybeAlign wholeAlignment(VectorType type) {
  return llvm::MaybeAlign(type.getNumElements() * type.getElementTypeBitWidth() / 8);
}

} // namespace

SmallVector<int64_t> stridesOf(MemRefType operand) { return operand.getStridesAndOffset().first; }

//===-- Expressions --===//

Value Expr::emit(KernelBuilder &builder, Type type) const {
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
  KernelBuilder &kernel = *condition.builder();
  Pair choices(kernel, ifTrue, ifFalse);
  return kernel.create<arith::SelectOp>(condition.emit(kernel), choices.a, choices.b);
}

Expr multiplyAdd(Expr a, Expr b, Expr c) {
  Pair factors(a, b);
  return factors.kernel.create<math::FmaOp>(factors.a, factors.b, c.emit(factors.kernel));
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
  return x.emit(*x.builder()).getType().isF32() ? x
                                                : unary<arith::ExtFOp>(x, typesOf(x).getF32Type());
}

//===-- Kernels --===//

KernelBuilder::KernelBuilder(const KernelSite &site, ArrayRef<MemRefType> operands, int64_t blocks,
                             int64_t threads)
    : opBuilder(site.location.getContext()), loc(site.location), warpWidth(site.gpu.warpWidth) {
  loc.getContext()
      ->loadDialect<arith::ArithDialect, math::MathDialect, memref::MemRefDialect, scf::SCFDialect,
                    vector::VectorDialect>();
  built = createGpuKernel(opBuilder, site, llvm::map_to_vector(operands, flatten), blocks, threads);
  threadIndex = create<gpu::ThreadIdOp>(gpu::Dimension::x);
  blockIndex = create<gpu::BlockIdOp>(gpu::Dimension::x);
}

Expr KernelBuilder::load(Value array, Expr index) {
  return create<memref::LoadOp>(array, index.emit(*this));
}

Value KernelBuilder::storable(Value array, Expr value) {
  Type element = getElementTypeOrSelf(array);
  Value stored = value.emit(*this, element.isBF16() ? opBuilder.getF32Type() : element);
  return stored.getType() == element ? stored
                                     : arith::TruncFOp::create(opBuilder, loc, element, stored);
}

void KernelBuilder::store(Value array, Expr index, Expr value) {
  Value stored = storable(array, value);
  memref::StoreOp::create(opBuilder, loc, stored, array, index.emit(*this));
}

Expr KernelBuilder::loadVector(Value array, Expr index, int64_t count) {
  auto type = VectorType::get({count}, getElementTypeOrSelf(array));
  return {*this, vector::LoadOp::create(opBuilder, loc, type, array, index.emit(*this),
                                        /*nontemporal=*/false, wholeAlignment(type))};
}

Exprs KernelBuilder::loadAligned(Value array, Expr index, int64_t count) {
  Value lanes = loadVector(array, index, count).emit(*this);
  Exprs values;
  for (int64_t lane = 0; lane < count; ++lane)
    values.push_back(create<vector::ExtractOp>(lanes, lane));
  return values;
}

void KernelBuilder::storeAligned(Value array, Expr index, ArrayRef<Expr> values) {
  auto type = VectorType::get({static_cast<int64_t>(values.size())}, getElementTypeOrSelf(array));
  auto elements = llvm::map_to_vector(values, [&](Expr value) { return storable(array, value); });
  Value lanes = vector::FromElementsOp::create(opBuilder, loc, type, elements);
  vector::StoreOp::create(opBuilder, loc, lanes, array, index.emit(*this), /*nontemporal=*/false,
                          wholeAlignment(type));
}

SmallVector<Value> KernelBuilder::gather(ArrayRef<Exprs *> variables) {
  SmallVector<Value> values;
  for (Exprs *group : variables)
    for (Expr variable : *group)
      values.push_back(variable.emit(*this));
  return values;
}

void KernelBuilder::scatter(ArrayRef<Exprs *> variables, ValueRange values) {
  size_t next = 0;
  for (Exprs *group : variables)
    for (Expr &variable : *group)
      variable = {*this, values[next++]};
}

void KernelBuilder::loop(Expr begin, Expr end, int64_t step, ArrayRef<Exprs *> variables,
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

void KernelBuilder::when(Expr condition, function_ref<void()> body, ArrayRef<Exprs *> variables) {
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

void KernelBuilder::barrier() { gpu::BarrierOp::create(opBuilder, loc); }

Expr KernelBuilder::shuffleXor(Expr value, int64_t mask) {
  auto shuffle =
      gpu::ShuffleOp::create(opBuilder, loc, value.emit(*this), static_cast<int32_t>(mask),
                             static_cast<int32_t>(warpWidth), gpu::ShuffleMode::XOR);
  return {*this, shuffle.getShuffleResult()};
}

Expr KernelBuilder::reduceLanes(Expr value, int64_t lanes, function_ref<Expr(Expr, Expr)> combine) {
  for (int64_t mask = 1; mask < lanes; mask *= 2)
    value = combine(value, shuffleXor(value, mask));
  return value;
}

std::pair<Expr, Expr> KernelBuilder::prefixSum(Expr count) {
  int64_t warps = built.threads / warpWidth;
  if (!warpTotals)
    warpTotals = sharedArray(warps, opBuilder.getI32Type());
  count = toWord(count);
  Expr before = toWord(constant(0));
  Expr total = before;
  for (int64_t mask = 1; mask < warpWidth; mask *= 2) {
    Expr other = shuffleXor(count, mask);
    before = before + select((thread() & mask) != 0, other, 0);
    count = count + other;
  }
  Expr ownWarp = thread() / warpWidth;
  when(thread() % warpWidth == 0, [&] { store(warpTotals, ownWarp, count); });
  barrier();
  for (int64_t warp = 0; warp < warps; ++warp) {
    Expr warpTotal = load(warpTotals, warp);
    before = before + select(warp < ownWarp, warpTotal, 0);
    total = total + warpTotal;
  }
  return {toIndex(before), toIndex(total)};
}

} // namespace lfc::codegen
