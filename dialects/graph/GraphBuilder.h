// Writes graphs as arithmetic: `x * rsqrt(mean + epsilon)`.

#pragma once

#include "dialects/graph/Graph.h"

#include "mlir/IR/Builders.h"

namespace lfc::graph {

class Tensor;

/// Gives each op that it inserts the current location, layer and phase.
class GraphBuilder : private mlir::OpBuilder::Listener, public mlir::ImplicitLocOpBuilder {
public:
  explicit GraphBuilder(mlir::MLIRContext *context);
  /// Inserts before `op`, and as a part of it.
  explicit GraphBuilder(mlir::Operation *op);
  GraphBuilder(const GraphBuilder &) = delete;

  /// Takes `op`'s location, layer and phase.
  void actFor(mlir::Operation *op);
  /// Names what follows, such as `model.layers.3.mlp`.
  void setName(const llvm::Twine &name);

  /// Appends an empty task to `module`, and moves into it.
  mlir::func::FuncOp beginTask(mlir::ModuleOp module, llvm::StringRef name);
  /// Adds a flat state to `module`, whose name must be free.
  StateOp declareState(mlir::ModuleOp module, const llvm::Twine &name, int64_t length,
                       mlir::Type element, MemoryKind kind);

  Tensor operator()(mlir::Value value);
  Tensor constant(mlir::ShapedType type, double value);
  Tensor iota(llvm::ArrayRef<int64_t> shape, int64_t dimension);
  /// A constant in memory, of f32 or i32.
  template <typename Element>
  Tensor table(llvm::ArrayRef<int64_t> shape, llvm::ArrayRef<Element> values);
  Tensor input(llvm::StringRef name, llvm::ArrayRef<int64_t> shape, mlir::Type element,
               llvm::ArrayRef<llvm::StringRef> axes = {}, ExtentAttr extent = nullptr);
  /// In f32, and the same for a whole step.
  Tensor scalarInput(llvm::StringRef name);
  /// In i32: how many of its runs matter in this micro-batch.
  Tensor sizeOf(ExtentAttr extent);
  /// Adds to an output, which is a metric if `per` names its divisor.
  void report(llvm::StringRef output, Tensor value, llvm::StringRef per = {});
  Tensor randomState(llvm::StringRef stream, const llvm::Twine &site);
  Tensor random(Tensor state, llvm::ArrayRef<int64_t> shape, int64_t draw = 0);
  Tensor read(StateOp state, int64_t offset, llvm::ArrayRef<int64_t> shape);
  void write(StateOp state, int64_t offset, Tensor value);

  std::string namePrefix; ///< for `setName`
  std::optional<int64_t> layer;
  Phase phase = Phase::Forward;

private:
  void notifyOperationInserted(mlir::Operation *op, InsertPoint previous) override;
};

/// A value, with the builder that operations on it go to. Where the two sides of an operator differ
/// in shape, the scalar is repeated. An operation that would change nothing adds no op.
class Tensor : public mlir::Value {
public:
  Tensor() = default;
  Tensor(GraphBuilder &builder, mlir::Value value) : mlir::Value(value), builder(&builder) {}

  GraphBuilder &getBuilder() const { return *builder; }
  llvm::ArrayRef<int64_t> shape() const { return shapeOf(*this); }
  int64_t rank() const { return typeOf(*this).getRank(); }
  mlir::Type element() const { return typeOf(*this).getElementType(); }

  /// A literal of this shape and type.
  Tensor filled(double value) const { return builder->constant(typeOf(*this), value); }
  /// Rounds or widens a real, or converts to or from an integer.
  Tensor to(mlir::Type type) const;
  Tensor widened() const { return to(builder->getF32Type()); }
  Tensor flattened() const { return reshape(typeOf(*this).getNumElements()); }

  Tensor reshape(llvm::ArrayRef<int64_t> newShape) const;
  llvm::SmallVector<Tensor, 3> split(int64_t dimension, llvm::ArrayRef<int64_t> sizes) const;
  /// Into `count` equal parts.
  llvm::SmallVector<Tensor, 3> splitEvenly(int64_t dimension, int64_t count) const;
  Tensor broadcast(llvm::ArrayRef<int64_t> newShape, llvm::ArrayRef<int64_t> dimensions) const;
  /// Dimension i of the result is dimension `order[i]`. To move the last one costs the vectors.
  Tensor transpose(llvm::ArrayRef<int64_t> order) const;
  /// Repeats each element along a new last dimension.
  Tensor alongRows(int64_t columns) const;
  /// Repeats the whole along new leading dimensions.
  Tensor forEachRow(llvm::ArrayRef<int64_t> newShape) const;

  Tensor reduce(ReduceKind kind, llvm::ArrayRef<int64_t> dimensions) const;
  Tensor rowSum() const { return reduce(ReduceKind::Sum, rank() - 1); }
  Tensor sum() const;

  /// An elementwise op of one operand: `x.apply<math::ExpOp>()`.
  template <typename Op>
  Tensor apply() const {
    return {*builder, Op::create(*builder, *this)};
  }

private:
  GraphBuilder *builder = nullptr;
};

template <typename Element>
Tensor GraphBuilder::table(llvm::ArrayRef<int64_t> shape, llvm::ArrayRef<Element> values) {
  mlir::Type element = std::is_integral_v<Element> ? mlir::Type(getI32Type()) : getF32Type();
  auto type = mlir::RankedTensorType::get(shape, element);
  return {*this, TableOp::create(*this, type, mlir::DenseElementsAttr::get(type, values))};
}

/// The first three are for integers too.
Tensor operator+(Tensor a, Tensor b);
Tensor operator-(Tensor a, Tensor b);
Tensor operator*(Tensor a, Tensor b);
Tensor operator/(Tensor a, Tensor b);
inline Tensor operator-(Tensor a) { return a.apply<mlir::arith::NegFOp>(); }
inline Tensor operator+(Tensor a, double b) { return a + a.filled(b); }
inline Tensor operator-(double a, Tensor b) { return b.filled(a) - b; }
inline Tensor operator*(Tensor a, double b) { return b == 1 ? a : a * a.filled(b); }

/// Comparisons of reals or of signed integers; false for a NaN.
Tensor less(Tensor a, Tensor b);
Tensor equal(Tensor a, Tensor b);
Tensor select(Tensor condition, Tensor ifTrue, Tensor ifFalse);
inline Tensor keepWhere(Tensor condition, Tensor x) { return select(condition, x, x.filled(0)); }
/// The same for a real of any precision, by way of f32.
inline Tensor zeroUnless(Tensor condition, Tensor x) {
  return keepWhere(condition, x.widened()).to(x.element());
}
inline Tensor atLeast(Tensor x, double least) {
  Tensor bound = x.filled(least);
  return select(less(x, bound), bound, x);
}
inline Tensor atMost(Tensor x, Tensor bound) { return select(less(bound, x), bound, x); }
/// For integers from 0 to 2^22: the quotient, rounded down, and what it leaves.
Tensor quotient(Tensor x, int64_t divisor);
inline Tensor remainder(Tensor x, int64_t divisor) {
  return x - quotient(x, divisor) * static_cast<double>(divisor);
}
/// 1 in f32 where `condition` holds, and else 0.
Tensor onesWhere(Tensor condition);
Tensor concat(llvm::ArrayRef<Tensor> parts, int64_t dimension);
/// `x` with zeros after it, so that a dimension has this size; and the reverse.
Tensor zeroPadded(Tensor x, int64_t dimension, int64_t size);
Tensor withoutPadding(Tensor x, int64_t dimension, int64_t size);
/// `x` cut along a dimension into the fewest parts of about one size, which is at most `most` or 1.
llvm::SmallVector<Tensor, 3> inChunks(Tensor x, int64_t dimension, int64_t most);

/// The row of `table` for each of `ids`. That of `paddingId` gets no gradient.
Tensor rowsAt(Tensor table, Tensor ids, std::optional<int64_t> paddingId = std::nullopt);
/// The same from a table that stays f32 in any precision.
Tensor exactRowsAt(Tensor table, Tensor ids);

struct MatmulOptions {
  bool transposeLhs = false;
  bool transposeRhs = false;
  mlir::Value bias;
  mlir::Value init;
  mlir::Type element; ///< of the result; by default the operands'
  bool exact = false;
};

Tensor matmul(Tensor lhs, Tensor rhs, const MatmulOptions &options = {});

struct BatchMatmulOptions {
  bool transposeLhs = false;
  bool transposeRhs = false;
  mlir::Value addend;
  float scale = 1; ///< of all but the addend
};

Tensor batchMatmul(Tensor lhs, Tensor rhs, const BatchMatmulOptions &options = {});

/// Writes a primitive out for a whole batch, as `torch.vmap` does. The batch is a new first
/// dimension of the mapped operands, and of the shapes that `batched` gives its results.
void cloneBatched(GraphBuilder &b, mlir::Operation &original, mlir::IRMapping &mapping,
                  llvm::function_ref<Shape(Shape)> batched);

} // namespace lfc::graph
