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

class Autocast {
public:
  void apply(PrecisionOpInterface op) {
    // A result's rule may look at the operands, so it is asked before they change.
    auto results = llvm::filter_to_vector(op->getResults(), [&](OpResult result) {
      return elementOf(result).isF32() && op.givesBf16(result);
    });
    for (OpOperand &operand : op->getOpOperands())
      if (elementOf(operand.get()).isF32() && op.takesBf16(operand))
        operand.set(rounded(operand.get()));
    llvm::for_each(results, roundResult);
  }

private:
  /// Makes a result bf16. Its users see it widened again.
  static void roundResult(OpResult result) {
    GraphBuilder b(result.getOwner());
    b.setInsertionPointAfterValue(result);
    result.setType(typeOf(result).clone(b.getBF16Type()));
    Tensor wide = b(result).widened();
    result.replaceAllUsesExcept(wide, wide.getDefiningOp());
  }

  /// Rounds as early as it can, so that what is moved about is already narrow.
  Value rounded(Value value) {
    if (Value known = cache.lookup(value))
      return known;
    Operation *op = value.getDefiningOp();
    GraphBuilder b(op ? op : &value.getParentBlock()->front());
    b.setInsertionPointAfterValue(value);
    if (auto rule = dyn_cast_if_present<PrecisionOpInterface>(op);
        !rule || !rule.commutesWithRounding())
      return cache[value] = b(value).to(b.getBF16Type());
    Operation *narrow = b.clone(*op);
    for (OpOperand &operand : narrow->getOpOperands())
      operand.set(rounded(operand.get()));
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
    Autocast autocast;
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(block))) {
      if (addsMatmuls(op)) {
        GraphBuilder b(op);
        b.setInsertionPointAfter(op);
        Tensor narrow = b(op->getResult(0)).to(b.getBF16Type());
        op->getResult(0).replaceAllUsesExcept(narrow.widened(), narrow.getDefiningOp());
      }
      if (auto rule = dyn_cast<PrecisionOpInterface>(op)) {
        autocast.apply(rule);
      } else if (op->getNumResults() > 0) {
        std::ignore = reportMissing<PrecisionOpInterface>(op);
        return signalPassFailure();
      }
    }
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
