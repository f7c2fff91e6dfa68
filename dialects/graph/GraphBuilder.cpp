#include "dialects/graph/GraphBuilder.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace lfc::graph {
namespace {

Tensor matching(Tensor value, Tensor other) {
  return value.rank() == 0 ? value.forEachRow(other.shape()) : value;
}

/// The scalar that `value` repeats, or null. It can be repeated to any shape directly.
Tensor repeatedScalar(Tensor value) {
  auto broadcast = value.getDefiningOp<BroadcastOp>();
  return broadcast && broadcast.getDimensions().empty() ? value.getBuilder()(broadcast.getInput())
                                                        : Tensor();
}

template <typename Op, typename... Settings>
Tensor binary(Tensor a, Tensor b, Settings... settings) {
  Value lhs = matching(a, b), rhs = matching(b, a);
  return a.getBuilder()(Op::create(a.getBuilder(), settings..., lhs, rhs));
}

template <typename RealOp, typename IntegerOp>
Tensor arithmetic(Tensor a, Tensor b) {
  return isa<FloatType>(a.element()) ? binary<RealOp>(a, b) : binary<IntegerOp>(a, b);
}

} // namespace

GraphBuilder::GraphBuilder(MLIRContext *context)
    : ImplicitLocOpBuilder(UnknownLoc::get(context), context) {
  setListener(this);
}

GraphBuilder::GraphBuilder(Operation *op) : GraphBuilder(op->getContext()) {
  setInsertionPoint(op);
  actFor(op);
}

void GraphBuilder::actFor(Operation *op) {
  setLoc(op->getLoc());
  layer = layerOf(op);
  phase = phaseOf(op);
}

void GraphBuilder::setName(const Twine &name) {
  setLoc(NameLoc::get(getStringAttr(namePrefix + name)));
}

void GraphBuilder::notifyOperationInserted(Operation *op, InsertPoint /*previous*/) {
  if (layer)
    setLayer(op, layer);
  if (phase != Phase::Forward)
    setPhase(op, phase);
}

func::FuncOp GraphBuilder::beginTask(ModuleOp module, StringRef name) {
  setInsertionPointToEnd(module.getBody());
  auto task = func::FuncOp::create(*this, name, getFunctionType({}, {}));
  setInsertionPointToStart(task.addEntryBlock());
  setInsertionPoint(func::ReturnOp::create(*this));
  return task;
}

StateOp GraphBuilder::declareState(ModuleOp module, const Twine &name, int64_t length, Type element,
                                   MemoryKind kind) {
  auto plain = OpBuilder::atBlockBegin(module.getBody());
  return StateOp::create(plain, module.getLoc(), name.str(), RankedTensorType::get(length, element),
                         kind, false, nullptr);
}

Tensor GraphBuilder::operator()(Value value) { return {*this, value}; }

Tensor GraphBuilder::constant(ShapedType type, double value) {
  Type element = type.getElementType();
  Attribute literal = isa<FloatType>(element)
                          ? Attribute(getFloatAttr(element, value))
                          : Attribute(getIntegerAttr(element, static_cast<int64_t>(value)));
  return {*this, arith::ConstantOp::create(*this, DenseElementsAttr::get(type, literal))};
}

Tensor GraphBuilder::iota(ArrayRef<int64_t> shape, int64_t dimension) {
  return {*this, IotaOp::create(*this, RankedTensorType::get(shape, getI32Type()), dimension)};
}

Tensor GraphBuilder::input(StringRef name, ArrayRef<int64_t> shape, Type element,
                           ArrayRef<StringRef> axes, ExtentAttr extent) {
  return {*this, InputOp::create(*this, RankedTensorType::get(shape, element), getStringAttr(name),
                                 nullptr, nullptr, axes.empty() ? nullptr : getStrArrayAttr(axes),
                                 extent)};
}

Tensor GraphBuilder::scalarInput(StringRef name) { return input(name, {}, getF32Type()); }

Tensor GraphBuilder::sizeOf(ExtentAttr extent) {
  return input("extent", {}, getI32Type(), {}, extent);
}

void GraphBuilder::report(StringRef output, Tensor value, StringRef per) {
  ReportOp::create(*this, output, value, per.empty() ? nullptr : getStringAttr(per));
}

Tensor GraphBuilder::randomState(StringRef stream, const Twine &site) {
  auto type = RankedTensorType::get(randomStateWords, getI32Type());
  return {*this, InputOp::create(*this, type, "random", getStringAttr(stream), getStringAttr(site),
                                 nullptr, nullptr)};
}

Tensor GraphBuilder::random(Tensor state, ArrayRef<int64_t> shape, int64_t draw) {
  return {*this, RandomOp::create(*this, RankedTensorType::get(shape, getF32Type()), state, draw)};
}

Tensor GraphBuilder::read(StateOp state, int64_t offset, ArrayRef<int64_t> shape) {
  return {*this, ReadOp::create(*this, state.getType().clone(shape), state.getSymName(), offset)};
}

void GraphBuilder::write(StateOp state, int64_t offset, Tensor value) {
  WriteOp::create(*this, state.getSymName(), offset, value);
}

Tensor Tensor::to(Type type) const {
  if (element() == type)
    return *this;
  Type result = typeOf(*this).clone(type);
  if (isa<IntegerType>(element()))
    return {*builder, arith::SIToFPOp::create(*builder, result, *this)};
  if (isa<IntegerType>(type))
    return {*builder, arith::FPToSIOp::create(*builder, result, *this)};
  if (type.isF32())
    return {*builder, arith::ExtFOp::create(*builder, result, *this)};
  if (auto widening = getDefiningOp<arith::ExtFOp>())
    return {*builder, widening.getIn()};
  return {*builder, arith::TruncFOp::create(*builder, result, *this)};
}

Tensor Tensor::reshape(ArrayRef<int64_t> newShape) const {
  if (shape() == newShape)
    return *this;
  if (Tensor scalar = repeatedScalar(*this))
    return scalar.forEachRow(newShape);
  return {*builder, ReshapeOp::create(*builder, typeOf(*this).clone(newShape), *this)};
}

SmallVector<Tensor, 3> Tensor::split(int64_t dimension, ArrayRef<int64_t> sizes) const {
  if (sizes.size() == 1)
    return {*this};
  SmallVector<Type> types;
  Shape part(shape());
  for (int64_t size : sizes) {
    part[dimension] = size;
    types.push_back(typeOf(*this).clone(part));
  }
  if (Tensor scalar = repeatedScalar(*this))
    return llvm::map_to_vector(types, [&](Type type) {
      return scalar.forEachRow(mlir::cast<ShapedType>(type).getShape());
    });
  return llvm::map_to_vector(SplitOp::create(*builder, types, *this, dimension).getParts(),
                             [&](Value value) { return Tensor(*builder, value); });
}

SmallVector<Tensor, 3> Tensor::splitEvenly(int64_t dimension, int64_t count) const {
  return split(dimension, Shape(count, shape()[dimension] / count));
}

Tensor Tensor::broadcast(ArrayRef<int64_t> newShape, ArrayRef<int64_t> dimensions) const {
  if (shape() == newShape && llvm::is_sorted(dimensions))
    return *this;
  return {*builder,
          BroadcastOp::create(*builder, typeOf(*this).clone(newShape), *this, dimensions)};
}

Tensor Tensor::transpose(ArrayRef<int64_t> order) const {
  Shape newShape, places(order.size());
  for (auto [place, dimension] : llvm::enumerate(order)) {
    newShape.push_back(shape()[dimension]);
    places[dimension] = static_cast<int64_t>(place);
  }
  if (order.back() == rank() - 1)
    return broadcast(newShape, places);
  // A broadcast keeps the last dimension last, so it is given one of size 1.
  Shape longer = newShape;
  longer.push_back(1);
  return broadcast(longer, places).reshape(newShape);
}

Tensor Tensor::alongRows(int64_t columns) const {
  Shape newShape(shape());
  newShape.push_back(columns);
  return broadcast(newShape, llvm::to_vector(llvm::seq(rank())));
}

Tensor Tensor::forEachRow(ArrayRef<int64_t> newShape) const {
  auto newRank = static_cast<int64_t>(newShape.size());
  return broadcast(newShape, llvm::to_vector(llvm::seq(newRank - rank(), newRank)));
}

Tensor Tensor::reduce(ReduceKind kind, ArrayRef<int64_t> dimensions) const {
  if (dimensions.empty())
    return *this;
  Shape kept(shape());
  for (int64_t dimension : llvm::reverse(dimensions))
    kept.erase(kept.begin() + dimension);
  return {*builder, ReduceOp::create(*builder, typeOf(*this).clone(kept), kind, *this, dimensions)};
}

Tensor Tensor::sum() const { return reduce(ReduceKind::Sum, llvm::to_vector(llvm::seq(rank()))); }

Tensor operator+(Tensor a, Tensor b) { return arithmetic<arith::AddFOp, arith::AddIOp>(a, b); }
Tensor operator-(Tensor a, Tensor b) { return arithmetic<arith::SubFOp, arith::SubIOp>(a, b); }
Tensor operator*(Tensor a, Tensor b) { return arithmetic<arith::MulFOp, arith::MulIOp>(a, b); }
Tensor operator/(Tensor a, Tensor b) { return binary<arith::DivFOp>(a, b); }

Tensor less(Tensor a, Tensor b) {
  return isa<FloatType>(a.element()) ? binary<arith::CmpFOp>(a, b, arith::CmpFPredicate::OLT)
                                     : binary<arith::CmpIOp>(a, b, arith::CmpIPredicate::slt);
}

Tensor equal(Tensor a, Tensor b) {
  return isa<FloatType>(a.element()) ? binary<arith::CmpFOp>(a, b, arith::CmpFPredicate::OEQ)
                                     : binary<arith::CmpIOp>(a, b, arith::CmpIPredicate::eq);
}

Tensor select(Tensor condition, Tensor ifTrue, Tensor ifFalse) {
  GraphBuilder &builder = condition.getBuilder();
  return builder(arith::SelectOp::create(builder, matching(condition, ifTrue), ifTrue, ifFalse));
}

Tensor onesWhere(Tensor condition) {
  GraphBuilder &b = condition.getBuilder();
  return keepWhere(condition, b.constant(typeOf(condition).clone(b.getF32Type()), 1));
}

Tensor concat(ArrayRef<Tensor> parts, int64_t dimension) {
  if (parts.size() == 1)
    return parts.front();
  Shape shape(parts.front().shape());
  for (Tensor part : parts.drop_front())
    shape[dimension] += part.shape()[dimension];
  GraphBuilder &builder = parts.front().getBuilder();
  return builder(ConcatOp::create(builder, typeOf(parts.front()).clone(shape),
                                  SmallVector<Value>(parts.begin(), parts.end()), dimension));
}

/// The half keeps a rounded quotient on the right side of a whole number.
Tensor quotient(Tensor x, int64_t divisor) {
  return ((x.widened() + 0.5) * (1.0 / static_cast<double>(divisor))).to(x.element());
}

Tensor zeroPadded(Tensor x, int64_t dimension, int64_t size) {
  Shape rest(x.shape());
  rest[dimension] = size - rest[dimension];
  if (rest[dimension] == 0)
    return x;
  return concat({x, x.getBuilder().constant(typeOf(x).clone(rest), 0)}, dimension);
}

Tensor withoutPadding(Tensor x, int64_t dimension, int64_t size) {
  int64_t rest = x.shape()[dimension] - size;
  return rest == 0 ? x : x.split(dimension, {size, rest}).front();
}

SmallVector<Tensor, 3> inChunks(Tensor x, int64_t dimension, int64_t most) {
  const int64_t whole = x.shape()[dimension];
  const int64_t count = llvm::divideCeilSigned(whole, std::max<int64_t>(most, 1));
  Shape sizes;
  for (int64_t part : llvm::seq(count))
    sizes.push_back((whole + part) / count);
  return x.split(dimension, sizes);
}

Tensor rowsAt(Tensor table, Tensor ids, std::optional<int64_t> paddingId) {
  GraphBuilder &b = table.getBuilder();
  Shape shape(ids.shape());
  shape.push_back(table.shape().back());
  return b(EmbeddingOp::create(b, typeOf(table).clone(shape), table, ids,
                               paddingId ? b.getI64IntegerAttr(*paddingId) : nullptr));
}

Tensor exactRowsAt(Tensor table, Tensor ids) {
  Tensor rows = rowsAt(table, ids);
  rows.getDefiningOp<EmbeddingOp>().setExact(true);
  return rows;
}

Tensor matmul(Tensor lhs, Tensor rhs, const MatmulOptions &options) {
  Shape shape(options.transposeLhs ? lhs.shape().take_back() : lhs.shape().drop_back());
  shape.push_back(options.transposeRhs ? rowsOf(rhs.shape()) : columnsOf(rhs.shape()));
  auto type = RankedTensorType::get(shape, options.element ? options.element : lhs.element());
  GraphBuilder &builder = lhs.getBuilder();
  return builder(MatmulOp::create(builder, type, lhs, rhs, options.bias, options.init,
                                  options.transposeLhs, options.transposeRhs, options.exact,
                                  ValueRange()));
}

Tensor batchMatmul(Tensor lhs, Tensor rhs, const BatchMatmulOptions &options) {
  Shape shape = {lhs.shape()[0], lhs.shape()[options.transposeLhs ? 2 : 1],
                 rhs.shape()[options.transposeRhs ? 1 : 2]};
  GraphBuilder &b = lhs.getBuilder();
  FloatAttr scale = options.scale == 1 ? nullptr : b.getF32FloatAttr(options.scale);
  return b(BatchMatmulOp::create(b, typeOf(lhs).clone(shape), lhs, rhs, options.addend,
                                 options.transposeLhs, options.transposeRhs, scale, nullptr));
}

void cloneBatched(GraphBuilder &b, Operation &original, IRMapping &mapping,
                  function_ref<Shape(Shape)> batched) {
  Operation *op = original.clone(mapping);
  op->setLoc(b.getLoc());
  op->setDiscardableAttrs(b.getDictionaryAttr({}));
  b.insert(op);
  for (Value result : op->getResults())
    result.setType(typeOf(result).clone(batched(Shape(shapeOf(result)))));
  auto shifted = [](ArrayRef<int64_t> dimensions) {
    return llvm::map_to_vector(dimensions, [](int64_t dimension) { return dimension + 1; });
  };
  TypeSwitch<Operation *>(op)
      .Case<SplitOp, ConcatOp, IotaOp>([](auto own) { own.setDimension(own.getDimension() + 1); })
      .Case([&](ReduceOp own) { own.setDimensions(shifted(own.getDimensions())); })
      .Case([&](BroadcastOp own) {
        auto dimensions = shifted(own.getDimensions());
        dimensions.insert(dimensions.begin(), 0);
        own.setDimensions(dimensions);
      })
      .Case([](arith::ConstantOp own) {
        own.setValueAttr(cast<DenseElementsAttr>(own.getValue()).resizeSplat(typeOf(own)));
      });
}

} // namespace lfc::graph
