#include "dialects/dist/Mesh.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_EXPANDCOMPOSITES
#define GEN_PASS_DEF_EXPANDCONVOLUTIONS
#define GEN_PASS_DEF_EXPANDPREFIXSUMS
#define GEN_PASS_DEF_EXPANDROWMOVES
#define GEN_PASS_DEF_EXPANDSCANS
#include "passes/Passes.h.inc"

namespace {

/// Expands the `Ops` of a task, and any that their expansions hold.
template <typename... Ops>
void expandAll(func::FuncOp task) {
  dist::Mesh mesh(task);
  Block &block = task.front();
  for (Operation *op = &block.front(); op;) {
    if (!isa<Ops...>(op)) {
      op = op->getNextNode();
      continue;
    }
    Operation *before = op->getPrevNode();
    GraphBuilder b(op);
    op->replaceAllUsesWith(cast<ExpansionOpInterface>(op).expand(b, mesh));
    op->erase();
    op = before ? before : &block.front();
  }
  eraseUnused(block);
}

struct ExpandComposites : impl::ExpandCompositesBase<ExpandComposites> {
  void runOnOperation() override { expandAll<ExpansionOpInterface>(getOperation()); }
};

// Some of lfc's own ops have a stage to themselves, so that `--emit` can stop at it.

struct ExpandPrefixSums : impl::ExpandPrefixSumsBase<ExpandPrefixSums> {
  void runOnOperation() override { expandAll<PrefixSumOp>(getOperation()); }
};

struct ExpandRowMoves : impl::ExpandRowMovesBase<ExpandRowMoves> {
  void runOnOperation() override { expandAll<MoveRowsOp>(getOperation()); }
};

struct ExpandConvolutions : impl::ExpandConvolutionsBase<ExpandConvolutions> {
  void runOnOperation() override { expandAll<ConvolutionOp, ConvolutionGradOp>(getOperation()); }
};

struct ExpandScans : impl::ExpandScansBase<ExpandScans> {
  void runOnOperation() override { expandAll<ScanOp, ScanGradOp>(getOperation()); }
};

} // namespace
} // namespace lfc::passes
