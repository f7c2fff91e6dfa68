#include "dialects/dist/Mesh.h"
#include "dialects/graph/Fusion.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_EXPANDCOMPOSITES
#define GEN_PASS_DEF_EXPANDCONVOLUTIONS
#define GEN_PASS_DEF_EXPANDDELTARULES
#define GEN_PASS_DEF_EXPANDPREFIXSUMS
#define GEN_PASS_DEF_EXPANDROWMOVES
#define GEN_PASS_DEF_EXPANDSCANS
#include "passes/Passes.h.inc"

namespace {

/// Expands the `Ops` of a task, and any that their expansions hold, but for those that have a
/// kernel.
template <typename... Ops>
void expandAll(func::FuncOp task, function_ref<bool(Operation *)> hasKernel = nullptr) {
  dist::Mesh mesh(task);
  Block &block = task.front();
  for (Operation *op = &block.front(); op;) {
    if (!isa<Ops...>(op) || (hasKernel && hasKernel(op))) {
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
  void runOnOperation() override { expandAll<ExpansionOpInterface>(getOperation(), isLibraryCall); }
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

/// Whether a scan, a delta rule or a gradient of one suits kernels that take up to these sizes.
/// Those for tensor cores move rows in pieces of 16 bytes.
bool suitsKernels(Operation *op, int64_t largestHead, int64_t largestState, bool tensorCores) {
  ArrayRef<int64_t> key = shapeOf(op->getOperand(1)), value = shapeOf(op->getOperand(2));
  const bool keepsState = isa<ScanOp, DeltaRuleOp>(op) && op->getNumResults() > 1;
  if (keepsState || value[3] > largestHead || key[3] > largestState ||
      !dist::Mesh(op->getParentOp()).ring().empty())
    return false;
  return !tensorCores ||
         (elementOf(op->getOperand(2)).isBF16() && value[3] % 8 == 0 && key[3] % 8 == 0 &&
          (shapeOf(op->getOperand(3)).size() == 3 || key[2] == value[2]));
}

struct ExpandDeltaRules : impl::ExpandDeltaRulesBase<ExpandDeltaRules> {
  using Base::Base;

  void runOnOperation() override {
    expandAll<DeltaRuleOp, DeltaRuleGradOp>(getOperation(), [&](Operation *op) {
      return suitsKernels(op, kernelValueSize, kernelKeySize, tensorCores);
    });
  }
};

struct ExpandScans : impl::ExpandScansBase<ExpandScans> {
  using Base::Base;

  void runOnOperation() override {
    Block &block = getOperation().front();
    if (llvm::none_of(block, llvm::IsaPred<ScanOp, ScanGradOp>))
      return markAllAnalysesPreserved();
    expandAll<ScanOp, ScanGradOp>(getOperation(), [&](Operation *op) {
      return suitsKernels(op, kernelHeadSize, kernelStateSize, tensorCores);
    });
    // A model parts a token's heads for the scan and joins them after it. An expansion does the
    // reverse, and fusion would not see through the pair.
    for (auto outer : block.getOps<ReshapeOp>())
      if (auto inner = outer.getInput().getDefiningOp<ReshapeOp>();
          inner && inner.getType().getRank() == 4 && inner.getInput().getType() == outer.getType())
        outer.getResult().replaceAllUsesWith(inner.getInput());
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
