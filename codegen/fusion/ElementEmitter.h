#pragma once

#include "codegen/fusion/IndexMath.h"
#include "codegen/fusion/KernelPlan.h"

#include <map>

namespace lfc::codegen {

/// An element of a tensor or, if `wide`, the vector that starts there, in row-major order.
struct Position {
  Coordinates coordinates;
  bool wide = false;
};

struct ElementOptions {
  int64_t width = 1;
  unsigned indexBits = 64;
  /// Whether vector accesses are known to be aligned.
  bool aligned = false;
  /// Whether the hardware's own exponential and reciprocal may be used.
  bool approximate = false;
};

/// Emits the code for one element, or one vector, of any value in a fusion. All targets share it.
///
/// Index maps cost nothing: they only change the position at which their operand is asked for.
/// Each value is emitted once for each position.
class ElementEmitter {
public:
  /// `arguments` are as `KernelPlan::argumentTypes` has them.
  ElementEmitter(mlir::ImplicitLocOpBuilder &builder, const KernelPlan &plan,
                 mlir::ValueRange arguments, const ElementOptions &options);

  /// A scalar or a vector, as `position` says.
  mlir::Value emit(mlir::Value value, const Position &position);
  void store(unsigned output, const Position &position, mlir::Value element);

  /// Supplies what the caller computes itself: a row's reduction.
  void define(mlir::Value value, const Position &position, mlir::Value element);
  /// From now on an output is loaded, and not computed again.
  void markStored(unsigned output);

  // The values that a body emits are local to it, and are forgotten at its end.

  using LoopBody =
      llvm::function_ref<llvm::SmallVector<mlir::Value>(mlir::Value, mlir::ValueRange)>;
  llvm::SmallVector<mlir::Value> loop(mlir::Value begin, mlir::Value end, mlir::ValueRange carried,
                                      LoopBody body);
  /// `body`'s values if `condition` holds or is null, else `otherwise`.
  llvm::SmallVector<mlir::Value> when(mlir::Value condition, mlir::ValueRange otherwise,
                                      llvm::function_ref<llvm::SmallVector<mlir::Value>()> body);
  /// The same two, for bodies that only store.
  void loop(mlir::Value begin, mlir::Value end, llvm::function_ref<void(mlir::Value)> body);
  void when(mlir::Value condition, llvm::function_ref<void()> body);

  /// Where two tensors of `shape` are interleaved, the two positions that hold theirs at
  /// `position`.
  std::array<Position, 2> pairsAt(const Position &position, llvm::ArrayRef<int64_t> shape) const;
  /// The vector whose lane i is lane `source(i)` of `first` and then `second`.
  mlir::Value shuffle(mlir::Value first, mlir::Value second,
                      llvm::function_ref<int64_t(int64_t)> source);

  Position positionAt(Coordinates coordinates) const;
  mlir::Value literal(float value, bool wide);
  mlir::Value identityOf(graph::ReduceKind kind, bool wide);
  mlir::Value combine(graph::ReduceKind kind, mlir::Value a, mlir::Value c);
  mlir::Value loadFlat(mlir::Value memory, mlir::Value offset, bool wide);
  void storeFlat(mlir::Value memory, mlir::Value offset, mlir::Value element);

  mlir::ImplicitLocOpBuilder &b;
  const KernelPlan &plan;
  const ElementOptions options;
  const IndexMath index;

private:
  mlir::Value compute(mlir::OpResult value, const Position &position);
  mlir::Value elementwise(mlir::Operation *op, const Position &position);
  mlir::Value slice(graph::SliceOp op, Position position);
  mlir::Value reduceInPlace(graph::ReduceOp op, const Position &position);
  mlir::Value random(graph::RandomOp op, const Position &position);
  mlir::Value random(graph::RandomAtOp op, const Position &position);
  /// Each lane's number. Elements that are consecutive begin at a multiple of the width.
  mlir::Value uniforms(mlir::Value site, int64_t drawNumber, bool wide, bool areConsecutive,
                       llvm::function_ref<mlir::Value(int64_t)> elementOfLane);
  mlir::Value load(unsigned argument, const Position &position);
  mlir::Value offsetOf(unsigned argument, const Position &position);
  mlir::Type typeFor(mlir::Type element, bool wide) const;
  mlir::Value splat(mlir::Value element, bool wide);

  using Key = llvm::SmallVector<const void *, 6>;
  static Key keyOf(mlir::Value value, const Position &position);

  llvm::SmallVector<mlir::Value> arguments;
  llvm::DenseMap<mlir::Value, unsigned> inMemory;
  std::map<Key, mlir::Value> emitted;
};

} // namespace lfc::codegen
