#pragma once

#include "dialects/graph/GraphBuilder.h"

namespace lfc::graph {

/// Reverse-mode autodiff of one block: each forward value's gradient so far. A gradient has its
/// value's type, except that a weight's is always f32.
class ReverseSweep {
public:
  /// For the gradients of `inputs`, which are arguments of `block` or values in it. A weight's goes
  /// to a `graph.accumulate`. New ops go where `builder` is.
  ReverseSweep(GraphBuilder &builder, mlir::Block &block, mlir::ValueRange inputs);

  /// Differentiates the block's ops, last first. It starts from what has been added so far, and
  /// from any `graph.minimize`.
  mlir::LogicalResult run();

  /// Null if nothing has been added to it.
  Tensor gradientOf(mlir::Value value) const { return gradients.lookup(value); }

  /// Adds to `value`'s gradient. `term` is called only if the value depends on an input.
  void add(mlir::Value value, llvm::function_ref<Tensor()> term);
  /// To the first of `values`, for as many as there are `terms`.
  void addEach(mlir::ValueRange values, mlir::ValueRange terms);

  /// As `add`, but not before `flush`.
  void addLater(mlir::Value value, std::function<Tensor()> term);
  void flush();

  /// For an op that has no derivative in its present form. It ends `run`.
  void refuse(mlir::Operation *op, llvm::StringRef condition = "") {
    op->emitOpError() << "has no derivative" << condition;
    isRefused = true;
  }

  GraphBuilder &builder;

private:
  struct Deferred {
    mlir::Value value;
    std::function<Tensor()> term;
    mlir::Location location;
    std::optional<int64_t> layer;
  };

  llvm::SmallVector<mlir::Operation *> forward;
  llvm::DenseSet<mlir::Value> active;
  llvm::DenseMap<mlir::Value, Tensor> gradients;
  llvm::SmallVector<Deferred> deferred;
  bool isRefused = false;
};

/// That of a weight's gradient.
inline mlir::Type wideType(mlir::Value value) {
  return typeOf(value).clone(mlir::Float32Type::get(value.getContext()));
}

} // namespace lfc::graph
