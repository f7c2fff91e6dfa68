#include "passes/Passes.h"
#include "passes/optimizer/Storage.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDBIASUPDATE
#include "passes/Passes.h.inc"

namespace {

void update(GraphBuilder &b, ParameterOp bias, double rate, Tensor isFinite,
            const Storage &storage) {
  b.setName(bias.getSymName());
  GroupOp group = storage.groupOf(bias);
  StateOp masters = storage.state(group.getMastersAttr());
  int64_t experts = bias.getType().getNumElements();
  Tensor counts = b.read(storage.state(group.getGradientsAttr()), bias.getOffset(), experts);
  // Compared with no division, so that a count that equals the mean is seen to.
  Tensor total = counts.rowSum(), scaled = counts * static_cast<double>(experts);
  Tensor change = select(less(scaled, total), counts.filled(rate),
                         select(less(total, scaled), counts.filled(-rate), counts.filled(0)));
  Tensor old = b.read(masters, bias.getOffset(), experts);
  b.write(masters, bias.getOffset(), select(isFinite, old + change, old));
}

struct AddBiasUpdate : impl::AddBiasUpdateBase<AddBiasUpdate> {
  void runOnOperation() override {
    Storage storage(getOperation());
    if (failed(storage.checkGrouped()))
      return signalPassFailure();
    GraphBuilder b(&getContext());
    for (int64_t rank = 0; rank < storage.mesh.pipelineRanks(); ++rank) {
      Tensor isFinite;
      for (GroupOp group : storage.groupsOn(rank)) {
        if (!group.getBalancingRate() || group.getBalancingRate()->isZero())
          continue;
        if (!isFinite) {
          beginTaskIn(b, getOperation(), "train", rank, "balance");
          Tensor norm = b.read(storage.output(b, "grad_norm"), 0, {});
          isFinite = isStepFinite(norm, b.read(storage.output(b, "loss"), 0, {}));
        }
        for (ParameterOp bias : storage.membersOf(group))
          update(b, bias, group.getBalancingRate()->convertToFloat(), isFinite, storage);
      }
    }
  }
};

} // namespace
} // namespace lfc::passes
