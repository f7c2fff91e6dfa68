#include "dialects/dist/Mesh.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_LOCALIZE
#include "passes/Passes.h.inc"

namespace {

/// What takes the place of the op's result; null if it stays.
Value localize(Operation *op, const Mesh &mesh) {
  GraphBuilder b(op);
  if (auto keep = dyn_cast<KeepOp>(op)) {
    Sharding kept = Sharding::replicated(shapeOf(keep).size());
    kept.dimensions[keep.getDimension()] = mesh.axesOf(keep.getAxes());
    return mesh.slice(b(keep.getInput()), kept);
  }
  if (auto unreduce = dyn_cast<UnreduceOp>(op)) {
    Tensor position = mesh.position(b, mesh.axesOf(unreduce.getAxes()));
    return zeroUnless(equal(position, position.filled(0)), b(unreduce.getInput()));
  }
  auto shardable = dyn_cast<ShardingRuleOpInterface>(op);
  return shardable ? shardable.localize(b, mesh) : nullptr;
}

struct Localize : impl::LocalizeBase<Localize> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    Mesh mesh(module);
    if (mesh.stageAxes().empty())
      return;
    for (auto parameter : module.getOps<ParameterOp>())
      parameter.setType(parameter.getType().clone(
          mesh.localShape(parameter.getType().getShape(), mesh.shardingFor(parameter.getAxes()))));

    for (auto task : module.getOps<func::FuncOp>()) {
      auto ops = llvm::to_vector(llvm::make_pointer_range(task.front()));
      for (Operation *op : ops) {
        if (isa<ReshardOp>(op)) {
          op->emitOpError() << "has no local form; run lower-reshards first";
          return signalPassFailure();
        }
        for (Value result : op->getResults())
          result.setType(
              typeOf(result).clone(mesh.localShape(shapeOf(result), mesh.shardingOf(result))));
      }
      for (Operation *op : llvm::reverse(ops)) {
        if (Value replacement = localize(op, mesh))
          op->getResult(0).replaceAllUsesWith(replacement);
        op->removeDiscardableAttr(shardingsKey);
      }
      eraseUnused(task.front());
    }
  }
};

} // namespace
} // namespace lfc::passes
