#include "passes/Passes.h"
#include "passes/optimizer/Storage.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_READWEIGHTS
#include "passes/Passes.h.inc"

namespace {

/// The state that holds a group's weights in this type: all of them, or at stage 3 a shard.
StateOp stateFor(GroupOp group, Type element, const Storage &storage) {
  return storage.state(element.isBF16()          ? group.getComputeAttr()
                       : group.getGatheredAttr() ? group.getGatheredAttr()
                                                 : group.getMastersAttr());
}

/// Gathers a group, and gives each use the run that it stands for.
void gather(GraphBuilder &b, GroupOp group, ArrayRef<OpOperand *> uses, const Storage &storage) {
  StateOp shard = stateFor(group, typeOf(uses.front()->get()).getElementType(), storage);
  Tensor all = collective(CollectiveKind::AllGather, b.read(shard, 0, group.getShardLength()),
                          storage.channelOf(group, "weights"));
  Shape sizes;
  DenseMap<Operation *, size_t> numbers;
  int64_t end = 0;
  for (ParameterOp member : storage.membersOf(group)) {
    sizes.push_back(member.getOffset() - end);
    llvm::erase(sizes, 0);
    numbers[member] = sizes.size();
    sizes.push_back(member.getType().getNumElements());
    end = member.getOffset() + sizes.back();
  }
  if (end < group.getLength())
    sizes.push_back(group.getLength() - end);
  SmallVector<Tensor> runs = all.split(0, sizes);
  for (OpOperand *use : uses) {
    auto weight = use->get().getDefiningOp<WeightOp>();
    use->set(
        runs[numbers.at(storage.parameter(weight.getParameterAttr()))].reshape(shapeOf(weight)));
  }
}

/// A group is gathered once for the forward pass and once for the backward pass, each time as the
/// group before it is first used.
void gatherShardedWeights(Block &block, const Storage &storage) {
  llvm::MapVector<std::tuple<Operation *, Type, int>, SmallVector<OpOperand *>> needs;
  for (Operation &op : block)
    for (OpOperand &operand : op.getOpOperands())
      if (auto weight = operand.get().getDefiningOp<WeightOp>())
        if (GroupOp group = storage.groupOf(storage.parameter(weight.getParameterAttr()));
            group.getZero() == 3)
          needs[{group, weight.getType().getElementType(), phaseOf(&op) == Phase::Forward}]
              .push_back(&operand);

  Operation *before = nullptr;
  for (auto &[key, uses] : needs) {
    Operation *first = uses.front()->getOwner();
    GraphBuilder b(first);
    b.setInsertionPoint(before ? before : first);
    gather(b, cast<GroupOp>(std::get<0>(key)), uses, storage);
    before = first;
  }
}

struct ReadWeights : impl::ReadWeightsBase<ReadWeights> {
  void runOnOperation() override {
    Storage storage(getOperation());
    if (failed(storage.checkGrouped()))
      return signalPassFailure();
    for (auto task : getOperation().getOps<func::FuncOp>()) {
      gatherShardedWeights(task.front(), storage);
      for (auto weight : llvm::make_early_inc_range(task.getOps<WeightOp>())) {
        ParameterOp parameter = storage.parameter(weight.getParameterAttr());
        if (GroupOp group = storage.groupOf(parameter); group.getZero() < 3) {
          GraphBuilder b(weight);
          weight.getResult().replaceAllUsesWith(
              b.read(stateFor(group, weight.getType().getElementType(), storage),
                     parameter.getOffset(), shapeOf(weight)));
        }
        weight.erase();
      }
    }
  }
};

} // namespace
} // namespace lfc::passes
