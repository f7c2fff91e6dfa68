// The interfaces of Rules.td, and the traits that answer them for whole classes of ops.

#pragma once

#include "mlir/IR/OpDefinition.h"

namespace lfc::graph {

class DecodeState;
class DeviceMesh;
class GraphBuilder;
class ReverseSweep;
struct ShardingRule;

/// How much of a layer activation checkpointing recomputes.
enum class Checkpointing { None, Selective, Full };

enum class DecodeKind { None, KvCache, Recurrent };

struct Cost {
  /// Of the matmuls that the model asks for, as MFU counts them. Masked scores are left out.
  double flops = 0;
  /// What the op's kernel computes again on top, as attention's gradient does the scores.
  double recomputedFlops = 0;
  /// Elements that it fetches from a table.
  double gathered = 0;
};

/// Whether `op` lies in a layer that `mode` recomputes at least as much of as `least`.
bool isCheckpointed(mlir::Operation *op, Checkpointing mode, Checkpointing least);
void populateElementwiseRule(mlir::Operation *op, ShardingRule &rule);

namespace traits { // NOLINTBEGIN(bugprone-crtp-constructor-accessibility): mlir::Op derives too
template <typename Op>
struct DenseMemory : mlir::OpTrait::TraitBase<Op, DenseMemory> {};
template <typename Op>
struct CommutesWithRounding : mlir::OpTrait::TraitBase<Op, CommutesWithRounding> {};
template <typename Op>
struct Collective : mlir::OpTrait::TraitBase<Op, Collective> {};
} // namespace traits

} // namespace lfc::graph

#include "dialects/graph/Rules.h.inc"

namespace lfc::graph {

/// Nothing for an op that no model holds and that has no cost, such as a collective.
inline Cost costOf(mlir::Operation *op) {
  auto known = mlir::dyn_cast<CostOpInterface>(op);
  return known ? known.getCost() : Cost();
}

template <typename Interface>
llvm::LogicalResult reportMissing(mlir::Operation *op) {
  return op->emitOpError() << "cannot be part of a model, since it does not implement "
                           << llvm::getTypeName<Interface>().rsplit("::").second;
}

/// Gives the ops of `arith` and `math` their rules.
void attachUpstreamRules(mlir::MLIRContext *context);

namespace traits {

using mlir::OpTrait::TraitBase;

/// Its results count as constants.
template <typename Op>
struct NoGradient : TraitBase<Op, NoGradient> {
  void differentiate(ReverseSweep & /*sweep*/) {}
};

template <typename Op>
struct ShardsElementwise : TraitBase<Op, ShardsElementwise> {
  void populateShardingRule(ShardingRule &rule) {
    populateElementwiseRule(this->getOperation(), rule);
  }
};

template <typename Op>
struct StaysF32 : TraitBase<Op, StaysF32> {
  bool takesBf16(mlir::OpOperand & /*operand*/) { return false; }
  bool givesBf16(mlir::OpResult /*result*/) { return false; }
};

template <typename Op>
struct RunsInBf16 : TraitBase<Op, RunsInBf16> {
  bool takesBf16(mlir::OpOperand & /*operand*/) { return true; }
  bool givesBf16(mlir::OpResult /*result*/) { return true; }
};

template <typename Op>
struct Recomputed : TraitBase<Op, Recomputed> {
  bool isSaved(Checkpointing /*mode*/) { return false; }
};

template <typename Op>
struct Saved : TraitBase<Op, Saved> {
  bool isSaved(Checkpointing /*mode*/) { return true; }
};

template <typename Op>
struct RecomputedWithLayer : TraitBase<Op, RecomputedWithLayer> {
  bool isSaved(Checkpointing mode) {
    return !isCheckpointed(this->getOperation(), mode, Checkpointing::Full);
  }
};

template <typename Op>
struct NoFlops : TraitBase<Op, NoFlops> {
  Cost getCost() { return {}; }
};

template <typename Op>
struct Stateless : TraitBase<Op, Stateless> {
  DecodeKind getDecodeKind() { return DecodeKind::None; }
  llvm::SmallVector<mlir::Value> decode(DecodeState & /*state*/) { return {}; }
};

} // namespace traits
} // namespace lfc::graph
// NOLINTEND(bugprone-crtp-constructor-accessibility)
