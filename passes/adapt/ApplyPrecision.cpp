#include "dialects/graph/Fusion.h"
#include "dialects/graph/GraphBuilder.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_APPLYPRECISION
#include "passes/Passes.h.inc"

namespace {

class Rounder {
public:
  void roundOperands(Operation *op) {
    auto experts = dyn_cast<ExpertsOp>(op);
    auto scan = dyn_cast<ScanOp>(op);
    for (OpOperand &operand : op->getOpOperands())
      if (typeOf(operand.get()).getElementType().isF32() &&
          !(experts && &operand == &experts.getWeightsMutable()) &&
          !(scan && &operand == &scan.getLogDecayMutable()))
        operand.set(rounded(operand.get()));
  }

  /// Makes a result bf16. Its users see it widened again.
  static void roundResult(OpResult result) {
    GraphBuilder b(result.getOwner());
    b.setInsertionPointAfterValue(result);
    result.setType(typeOf(result).clone(b.getBF16Type()));
    Tensor wide = b(result).widened();
    result.replaceAllUsesExcept(wide, wide.getDefiningOp());
  }

private:
  /// Rounds as early as it can, so that what is moved about is already narrow.
  Value rounded(Value value) {
    if (Value known = cache.lookup(value))
      return known;
    Operation *op = value.getDefiningOp();
    GraphBuilder b(op ? op : &value.getParentBlock()->front());
    b.setInsertionPointAfterValue(value);
    if (!isa_and_present<WeightOp, ReshapeOp, ConcatOp>(op))
      return cache[value] = b(value).to(b.getBF16Type());
    Operation *narrow = b.clone(*op);
    roundOperands(narrow);
    narrow->getResult(0).setType(typeOf(value).clone(b.getBF16Type()));
    return cache[value] = narrow->getResult(0);
  }

  DenseMap<Value, Value> cache;
};

/// Whether it adds two rounded matmuls, as an adapter does. One matmul will compute that sum.
bool addsMatmuls(Operation *op) {
  return isa<arith::AddFOp>(op) && llvm::all_of(op->getOperands(), [](Value operand) {
           return operand.getDefiningOp<arith::ExtFOp>() &&
                  isa_and_present<MatmulOp>(sourceOf(operand).getDefiningOp());
         });
}

struct ApplyPrecision : impl::ApplyPrecisionBase<ApplyPrecision> {
  using Base::Base;

  void runOnOperation() override {
    if (!bf16)
      return;
    Block &block = getOperation().front();
    Rounder rounder;
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(block))) {
      if (addsMatmuls(op)) {
        GraphBuilder b(op);
        b.setInsertionPointAfter(op);
        Tensor narrow = b(op->getResult(0)).to(b.getBF16Type());
        op->getResult(0).replaceAllUsesExcept(narrow.widened(), narrow.getDefiningOp());
      }
      bool viewsRounded = isView(op) && op->getOperand(0).getDefiningOp<arith::ExtFOp>();
      if (!viewsRounded && !isa<MatmulOp, AttentionOp, EmbeddingOp, MoveRowsOp, BoundaryOp,
                                LogitsOp, LossHeadOp, ExpertsOp, ScanOp>(op))
        continue;
      if (auto product = dyn_cast<MatmulOp>(op); product && product.getExact())
        continue;
      if (isa<MoveRowsOp>(op) &&
          isa_and_present<LossHeadOp>(sourceOf(op->getOperand(0)).getDefiningOp()))
        continue;
      if (auto boundary = dyn_cast<BoundaryOp>(op); boundary && boundary.getExact())
        continue;
      rounder.roundOperands(op);
      // What a head gives, and attention's log-sum-exp, stay f32.
      if (!isa<LogitsOp, LossHeadOp>(op))
        for (OpResult result : op->getResults().take_front(isView(op) ? op->getNumResults() : 1))
          Rounder::roundResult(result);
    }
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
