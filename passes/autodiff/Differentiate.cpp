#include "dialects/graph/ReverseSweep.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_DIFFERENTIATE
#include "passes/Passes.h.inc"

namespace {

SmallVector<Value> trainedWeightsOf(func::FuncOp task) {
  DenseSet<StringAttr> frozen;
  for (auto parameter : task->getParentOfType<ModuleOp>().getOps<ParameterOp>())
    if (optimizerOf(parameter) == Optimizer::Frozen || optimizerOf(parameter) == Optimizer::Local)
      frozen.insert(parameter.getSymNameAttr());
  SmallVector<Value> trained;
  for (auto weight : task.getOps<WeightOp>())
    if (!frozen.contains(weight.getParameterAttr().getAttr()))
      trained.push_back(weight);
  return trained;
}

struct Differentiate : impl::DifferentiateBase<Differentiate> {
  void runOnOperation() override {
    Block &block = getOperation().front();
    GraphBuilder b(block.getTerminator());
    if (failed(ReverseSweep(b, block, trainedWeightsOf(getOperation())).run()))
      return signalPassFailure();
    for (auto objective : llvm::make_early_inc_range(block.getOps<MinimizeOp>()))
      objective.erase();
    for (auto detach : block.getOps<DetachOp>())
      detach.getResult().replaceAllUsesWith(detach.getInput());
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
