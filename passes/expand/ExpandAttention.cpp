#include "dialects/dist/Mesh.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/expand/AttentionBlocks.h"
#include "passes/expand/RingAttention.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_EXPANDATTENTION
#include "passes/Passes.h.inc"

namespace {

struct ExpandAttention : impl::ExpandAttentionBase<ExpandAttention> {
  void runOnOperation() override {
    Mesh mesh(getOperation());
    Block &block = getOperation().front();
    for (Operation &op : llvm::make_early_inc_range(block)) {
      if (!isa<AttentionOp, AttentionGradOp>(op) || !op.hasAttr(blockOfKey))
        continue;
      GraphBuilder b(&op);
      AttentionBlocks blocks(b, mesh, &op);
      auto operands = llvm::map_to_vector(op.getOperands().take_front(isa<AttentionOp>(op) ? 3 : 6),
                                          [&](Value operand) { return b(operand); });
      if (!mesh.ring().empty() && !blocks.getSettings().getCausal()) {
        op.emitOpError() << "must be causal to go round a zigzag ring";
        return signalPassFailure();
      }
      SmallVector<Tensor> results = mesh.ring().empty() ? blocks.compute(operands, {})
                                                        : ringAttention(blocks, mesh, operands);
      op.replaceAllUsesWith(llvm::to_vector_of<Value>(results));
      op.erase();
    }
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
