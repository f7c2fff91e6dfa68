#include "dialects/graph/GraphBuilder.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_EXPANDROWMOVES
#include "passes/Passes.h.inc"

namespace {

struct ExpandRowMoves : impl::ExpandRowMovesBase<ExpandRowMoves> {
  void runOnOperation() override {
    Block &block = getOperation().front();
    for (MoveRowsOp op : block.getOps<MoveRowsOp>()) {
      GraphBuilder b(op);
      Tensor input = b(op.getInput()), sources = b(op.getSources());
      int64_t count = input.shape()[1], width = input.shape()[2];
      Tensor rows = b.iota(sources.shape(), 0) * static_cast<double>(count) + atLeast(sources, 0);
      Tensor found = rowsAt(input.reshape({rowsOf(input.shape()), width}), rows).widened();
      Tensor isFilled = less(sources.filled(-1), sources).alongRows(width);
      op.getResult().replaceAllUsesWith(keepWhere(isFilled, found).to(input.element()));
    }
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
