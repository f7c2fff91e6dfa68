#include "dialects/graph/Fusion.h"
#include "dialects/graph/GraphBuilder.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_INSERTCOPIES
#include "passes/Passes.h.inc"

namespace {

/// Operands that are computed straight into their user's memory.
bool isPlaced(OpOperand &operand) {
  Operation *user = operand.getOwner();
  return isa<WriteOp, ConcatOp>(user) || initOf(user) == &operand;
}

struct InsertCopies : impl::InsertCopiesBase<InsertCopies> {
  void runOnOperation() override {
    Block &block = getOperation().front();
    for (auto boundary : llvm::make_early_inc_range(block.getOps<BoundaryOp>())) {
      boundary.getResult().replaceAllUsesWith(boundary.getInput());
      boundary.erase();
    }

    DenseSet<Value> placed;
    for (Operation &op : block)
      for (OpOperand &operand : op.getOpOperands()) {
        bool fine = isPlaced(operand) ? claim(operand, placed)
                                      : !isLibraryCall(&op) || liesInMemory(operand.get());
        if (fine)
          continue;
        GraphBuilder b(&op);
        operand.set(b(operand.get()).apply<CopyOp>());
      }
  }

  /// A value can be computed into one place only, and an `init` is lost to its other users.
  static bool claim(OpOperand &operand, DenseSet<Value> &placed) {
    bool overwritten = initOf(operand.getOwner()) == &operand;
    Value value = operand.get();
    while (value.hasOneUse() && value.getDefiningOp<ReshapeOp>())
      value = value.getDefiningOp()->getOperand(0);
    Operation *op = value.getDefiningOp();
    if (overwritten && !value.hasOneUse())
      return false;
    bool computed = isComputing(op) || isLibraryCall(op) || isa_and_present<ConcatOp>(op);
    return (computed || (overwritten && isa_and_present<ReadOp>(op))) &&
           placed.insert(value).second;
  }
};

} // namespace
} // namespace lfc::passes
