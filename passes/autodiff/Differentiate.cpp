#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/autodiff/Derivatives.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_DIFFERENTIATE
#include "passes/Passes.h.inc"

namespace {

struct Differentiate : impl::DifferentiateBase<Differentiate> {
  void runOnOperation() override {
    Block &block = getOperation().front();
    GraphBuilder b(block.getTerminator());
    ReverseSweep sweep(b, block);
    SmallVector<Operation *> forward =
        llvm::to_vector(llvm::make_pointer_range(block.without_terminator()));
    for (Operation *op : llvm::reverse(forward)) {
      b.actFor(op);
      b.phase = Phase::InputGradient;
      if (auto objective = dyn_cast<MinimizeOp>(op)) {
        sweep.add(objective.getValue(), [&] { return b(objective.getValue()).filled(1); });
        objective.erase();
        continue;
      }
      bool reached = llvm::any_of(op->getResults(), [&](Value result) {
        return static_cast<bool>(sweep.gradientOf(result));
      });
      if (reached && failed(propagateGradients(op, sweep)))
        return signalPassFailure();
    }
    sweep.flush();
    for (auto detach : block.getOps<DetachOp>())
      detach.getResult().replaceAllUsesWith(detach.getInput());
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
