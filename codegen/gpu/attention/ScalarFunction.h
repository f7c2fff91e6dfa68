// A function of scalars that a kernel's generator is given as IR, and copies into the kernel for
// each element.

#pragma once

#include "codegen/gpu/KernelBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <memory>

namespace lfc::codegen {

/// One block of `arith` and `math` ops on f32, i32 and i1. Scalars are tensors of rank 0, as in the
/// graph dialect, whose builder and derivatives thus apply.
class ScalarFunction {
public:
  ScalarFunction() = default;
  explicit ScalarFunction(mlir::OwningOpRef<mlir::func::FuncOp> function)
      : function(std::make_shared<mlir::OwningOpRef<mlir::func::FuncOp>>(std::move(function))) {}

  explicit operator bool() const { return function != nullptr; }
  mlir::Block &body() const { return function->get().front(); }
  int64_t resultCount() const { return body().getTerminator()->getNumOperands(); }
  bool reads(unsigned argument) const { return !body().getArgument(argument).use_empty(); }

  /// With one more result: the derivative of the first by the first argument. Reports an op that
  /// has none.
  mlir::FailureOr<ScalarFunction> withDerivative() const;

private:
  std::shared_ptr<mlir::OwningOpRef<mlir::func::FuncOp>> function;
};

/// Emits calls of a function inline. An op whose operands an earlier call has seen is not emitted
/// again, so all calls must be made in one block of the kernel.
class InlineCalls {
public:
  InlineCalls(KernelBuilder &kernel, const ScalarFunction &function,
              mlir::arith::FastMathFlags flags = mlir::arith::FastMathFlags::none)
      : kernel(kernel), function(function), flags(flags) {}

  /// Arguments that the function does not read may be anything.
  Exprs operator()(llvm::ArrayRef<Expr> arguments);

private:
  mlir::Value emit(mlir::Operation &op, llvm::ArrayRef<mlir::Value> operands);

  KernelBuilder &kernel;
  const ScalarFunction &function;
  mlir::arith::FastMathFlags flags;
  llvm::DenseMap<std::pair<mlir::Operation *, llvm::SmallVector<mlir::Value, 3>>, mlir::Value>
      emitted;
};

} // namespace lfc::codegen
