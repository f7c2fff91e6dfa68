#pragma once

#include "dialects/graph/GraphBuilder.h"

namespace lfc::passes {

/// The state of a reverse sweep: each forward value's gradient so far. A gradient has its value's
/// type, except that a weight's is always f32.
class ReverseSweep {
public:
  /// Finds the values of `block` that depend on a weight that is not frozen. New ops go where
  /// `builder` is.
  ReverseSweep(graph::GraphBuilder &builder, mlir::Block &block);

  /// Null if nothing has been added to it.
  graph::Tensor gradientOf(mlir::Value value) const { return gradients.lookup(value); }

  /// Adds to `value`'s gradient. `term` is called only if the value depends on a weight.
  void add(mlir::Value value, llvm::function_ref<graph::Tensor()> term);

  /// The same, but not before `flush`.
  void addLater(mlir::Value value, std::function<graph::Tensor()> term);
  void flush();

  graph::GraphBuilder &builder;

private:
  struct Deferred {
    mlir::Value value;
    std::function<graph::Tensor()> term;
    mlir::Location location;
    std::optional<int64_t> layer;
  };

  llvm::DenseSet<mlir::Value> active;
  llvm::DenseMap<mlir::Value, graph::Tensor> gradients;
  llvm::SmallVector<Deferred> deferred;
};

/// Passes the gradients of `op`'s results on to its operands. Fails if it has no derivative.
mlir::LogicalResult propagateGradients(mlir::Operation *op, ReverseSweep &sweep);

} // namespace lfc::passes
