// Builds a kernel's MLIR from code that reads like the kernel.

#pragma once

#include "mlir/IR/Builders.h"
#include "llvm/ADT/STLFunctionalExtras.h"

#include <variant>

namespace lfc::codegen {

class ExprBuilder;

/// A scalar of the kernel: an f32, an unsigned integer or an i1. Operators on it emit operations. A
/// C++ number is an `Expr` too, and takes the type of the other operand. On a CPU it may also be a
/// vector of f32, beside which a scalar is repeated.
class Expr {
public:
  Expr() = default;
  Expr(ExprBuilder &kernel, mlir::Value value) : kernel(&kernel), content(value) {}
  Expr(std::integral auto number) : content(static_cast<int64_t>(number)) {}
  Expr(std::floating_point auto number) : content(static_cast<float>(number)) {}

  /// The MLIR value. A number becomes a constant of `type`, by default index or f32.
  mlir::Value emit(ExprBuilder &builder, mlir::Type type = {}) const;
  /// Null for a number.
  ExprBuilder *builder() const { return kernel; }
  /// Whether it is the C++ number 0.
  bool isZero() const { return content == Content(int64_t{0}) || content == Content(0.0F); }

private:
  using Content = std::variant<mlir::Value, int64_t, float>;
  ExprBuilder *kernel = nullptr;
  Content content;
};

using Exprs = llvm::SmallVector<Expr>;

Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator*(Expr a, Expr b);
Expr operator/(Expr a, Expr b);
Expr operator%(Expr a, Expr b);
Expr operator&(Expr a, Expr b);
Expr operator|(Expr a, Expr b);
Expr operator^(Expr a, Expr b);
Expr operator<<(Expr a, Expr b);
Expr operator>>(Expr a, Expr b);
Expr operator<(Expr a, Expr b);
Expr operator<=(Expr a, Expr b);
Expr operator==(Expr a, Expr b);
Expr operator!=(Expr a, Expr b);
Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);
Expr select(Expr condition, Expr ifTrue, Expr ifFalse);
/// a x b + c, rounded once.
Expr multiplyAdd(Expr a, Expr b, Expr c);
/// By the hardware's approximation.
Expr fastExp(Expr x);
/// Likewise; results below 2^-126 may be 0.
Expr fastExp2(Expr x);
/// Likewise, to 11 bits.
Expr fastTanh(Expr x);
Expr naturalLog(Expr x);
Expr hyperbolicTangent(Expr x);
/// f32 from f32 or bf16.
Expr widen(Expr x);
Expr toIndex(Expr word);
/// An index's low 32 bits.
Expr toWord(Expr index);
/// f32 from those bits.
Expr toReal(Expr x);

/// What a GPU's kernels and a CPU's have in common.
class ExprBuilder {
public:
  explicit ExprBuilder(mlir::Location location);
  ExprBuilder(const ExprBuilder &) = delete;

  mlir::OpBuilder &ops() { return opBuilder; }
  mlir::Location location() const { return loc; }

  /// Emits an op of one result, folded where it can be.
  template <class Op, class... Arguments>
  Expr create(Arguments &&...arguments) {
    return {*this, opBuilder.createOrFold<Op>(loc, std::forward<Arguments>(arguments)...)};
  }

  /// Makes a number into a value, so that an operator needs no other.
  Expr constant(Expr number) { return {*this, number.emit(*this)}; }

  /// Hands out the arguments in order.
  mlir::Value nextArgument() { return arguments[argumentsTaken++]; }

  Expr load(mlir::Value array, Expr index);
  /// Rounds an f32 if the array is of bf16.
  void store(mlir::Value array, Expr index, Expr value);

  /// Runs `body` for each index from `begin` to below `end`. What it leaves in `variables` is
  /// carried to the next round and out of the loop.
  void loop(Expr begin, Expr end, int64_t step, llvm::ArrayRef<Exprs *> variables,
            llvm::function_ref<void(Expr)> body);
  /// Runs `body` where `condition` holds; elsewhere `variables` stay as they were.
  void when(Expr condition, llvm::function_ref<void()> body,
            llvm::ArrayRef<Exprs *> variables = {});

protected:
  mlir::Value storable(mlir::Value array, Expr value);

  mlir::OpBuilder opBuilder;
  mlir::Location loc;
  mlir::ValueRange arguments;

private:
  llvm::SmallVector<mlir::Value> gather(llvm::ArrayRef<Exprs *> variables);
  void scatter(llvm::ArrayRef<Exprs *> variables, mlir::ValueRange values);

  unsigned argumentsTaken = 0;
};

/// The coordinates of `index` in a row-major array of `shape`.
template <size_t Rank>
std::array<Expr, Rank> delinearize(Expr index, const int64_t (&shape)[Rank]) {
  std::array<Expr, Rank> coordinates;
  for (size_t axis = Rank - 1; axis > 0; --axis) {
    coordinates[axis] = index % shape[axis];
    index = index / shape[axis];
  }
  coordinates[0] = index;
  return coordinates;
}

inline int64_t ceilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

llvm::SmallVector<int64_t> stridesOf(mlir::MemRefType operand);
/// From an operand's first element to its last.
mlir::MemRefType flatten(mlir::MemRefType operand);

} // namespace lfc::codegen
