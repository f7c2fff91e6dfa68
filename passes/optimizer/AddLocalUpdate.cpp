#include "passes/Passes.h"
#include "passes/optimizer/Storage.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDLOCALUPDATE
#include "passes/Passes.h.inc"

namespace {

struct AddLocalUpdate : impl::AddLocalUpdateBase<AddLocalUpdate> {
  void runOnOperation() override {
    Storage storage(getOperation());
    if (failed(storage.checkGrouped()))
      return signalPassFailure();
    GraphBuilder b(&getContext());
    b.setName("optimizer.local");
    for (int64_t rank = 0; rank < storage.mesh.pipelineRanks(); ++rank) {
      auto groups = llvm::filter_to_vector(storage.groupsOn(rank), [](GroupOp group) {
        return optimizerOf(group) == Optimizer::Local;
      });
      if (groups.empty())
        continue;
      beginTaskIn(b, getOperation(), "train", rank, "update_local");
      Tensor norm = b.read(storage.output(b, "grad_norm"), 0, {});
      Tensor isFinite = isStepFinite(norm, b.read(storage.output(b, "loss"), 0, {}));
      for (GroupOp group : groups) {
        StateOp masters = storage.state(group.getMastersAttr());
        Tensor old = b.read(masters, 0, group.getShardLength());
        Tensor change = b.read(storage.state(group.getGradientsAttr()), 0, old.shape()) *
                        group.getTrainingAttr().getLrScale().getValueAsDouble();
        Tensor weights = select(isFinite, old - change, old);
        b.write(masters, 0, weights);
        storage.writeCopies(group, weights);
      }
    }
  }
};

} // namespace
} // namespace lfc::passes
