#pragma once

#include "dialects/graph/Graph.h"

namespace lfc::passes {

/// Where a tensor lies inside some memory. Everything counts elements.
struct Layout {
  graph::Shape shape;
  graph::Shape strides;
  int64_t offset = 0;

  static Layout dense(llvm::ArrayRef<int64_t> shape, int64_t offset = 0);
  bool isDense() const { return strides == dense(shape).strides; }
  /// Just past the last element.
  int64_t end() const;
  Layout slice(int64_t dimension, int64_t start, int64_t size) const;
  /// Fails if it would join dimensions that have a gap between them.
  std::optional<Layout> reshape(llvm::ArrayRef<int64_t> newShape) const;

  bool operator==(const Layout &) const = default;
};

/// How views lie in what they start from, if that is dense, and if strides can say so.
std::optional<Layout> layoutOfView(mlir::Value value);

struct Place {
  /// What outlives the task is known by its declaration: a `graph.state`, or the `graph.input` or
  /// `graph.table` itself. An allocation is known by a value that fills it.
  llvm::PointerUnion<mlir::Operation *, mlir::Value> memory;
  Layout layout;

  bool operator==(const Place &) const = default;
};

/// Decides where each value of a fused task lies.
///
/// A sweep from the end sends each value to the state, concatenation or `init` that it is bound
/// for; the others get an allocation. A sweep from the start then lets fusions store over inputs.
class Placement {
public:
  /// Fails, with a diagnostic, where that would take a copy.
  static mlir::FailureOr<Placement> of(mlir::func::FuncOp task, const mlir::SymbolTable &symbols);

  Place placeOf(mlir::Value value) const;

private:
  mlir::LogicalResult send(mlir::OpOperand &operand, const Place &place);
  mlir::LogicalResult placeResults(mlir::Block &block, const mlir::SymbolTable &symbols);
  mlir::LogicalResult placeViews(mlir::Block &block);
  void reuseDyingInputs(mlir::Block &block);
  mlir::LogicalResult checkStateOrder(mlir::Block &block) const;

  llvm::DenseMap<mlir::Value, Place> places;
  /// From an allocation to the earlier one whose memory it takes over.
  llvm::DenseMap<mlir::Value, mlir::Value> reused;
};

} // namespace lfc::passes
