#include "passes/Passes.h"
#include "passes/optimizer/Storage.h"
#include "runtime/options/Mxfp4.h"
#include "runtime/options/Nf4.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_READWEIGHTS
#include "passes/Passes.h.inc"

namespace {

/// The states that hold a group's weights for a reader of this type: all of them, or at stage 3 a
/// shard. There are two for 4 bits, the codes and their scales.
SmallVector<StateOp, 2> statesFor(GroupOp group, Type element, const Storage &storage) {
  if (group.getScalesAttr())
    return {storage.state(group.getMastersAttr()), storage.state(group.getScalesAttr())};
  FlatSymbolRefAttr copy = element.isBF16() ? group.getComputeAttr() : group.getGatheredAttr();
  return {storage.state(copy ? copy : group.getMastersAttr())};
}

/// How many weights one of a state's elements stands for.
int64_t weightsPerElement(GroupOp group, StateOp state) {
  return group.getScalesAttr() ? group.getShardLength() / state.getType().getNumElements() : 1;
}

/// Each bit of a code halves the candidates, so no lane of a vector needs a look-up of its own.
Tensor decode(Tensor words, Tensor scales, StorageKind kind) {
  GraphBuilder &b = words.getBuilder();
  Shape shape = {scales.shape()[0], words.shape()[0] / scales.shape()[0], nf4PerWord};
  Tensor word = words.reshape(ArrayRef(shape).drop_back()).alongRows(nf4PerWord);
  Tensor code = b(arith::ShRUIOp::create(b, word, b.iota(shape, 2) * 4));
  Tensor scale = scales.broadcast(shape, 0);
  auto candidates = llvm::map_to_vector(kind == StorageKind::Nf4 ? nf4Values : mxfp4Values,
                                        [&](float value) { return scale.filled(value); });
  for (int bit = 1; candidates.size() > 1; bit *= 2) {
    Tensor isClear = equal(b(arith::AndIOp::create(b, code, code.filled(bit))), code.filled(0));
    for (size_t pair = 0; pair < candidates.size() / 2; ++pair)
      candidates[pair] = select(isClear, candidates[2 * pair], candidates[2 * pair + 1]);
    candidates.truncate(candidates.size() / 2);
  }
  return candidates.front() * scale;
}

/// Gives a use its weight from `runs`, one of each state. Each use decodes 4 bits for itself, just
/// before it, so that no decoded matrix lasts until the backward pass.
void supply(OpOperand &use, ArrayRef<Value> runs, GroupOp group) {
  GraphBuilder b(use.getOwner());
  ShapedType type = typeOf(use.get());
  Tensor flat =
      runs.size() == 1 ? b(runs[0]) : decode(b(runs[0]), b(runs[1]), storageKindOf(group));
  use.set(flat.to(type.getElementType()).reshape(type.getShape()));
}

/// Gathers a state, and cuts it into its members' runs.
DenseMap<Operation *, Value> gather(GraphBuilder &b, GroupOp group, StateOp shard,
                                    const Storage &storage) {
  Tensor all = collective(CollectiveKind::AllGather, b.read(shard, 0, shard.getType().getShape()),
                          storage.channelOf(group, "weights"));
  int64_t unit = weightsPerElement(group, shard), end = 0;
  Shape sizes;
  DenseMap<Operation *, size_t> numbers;
  for (ParameterOp member : storage.membersOf(group)) {
    sizes.push_back(member.getOffset() / unit - end);
    llvm::erase(sizes, 0);
    numbers[member] = sizes.size();
    sizes.push_back(member.getType().getNumElements() / unit);
    end = member.getOffset() / unit + sizes.back();
  }
  if (end < all.shape()[0])
    sizes.push_back(all.shape()[0] - end);
  SmallVector<Tensor> parts = all.split(0, sizes);
  DenseMap<Operation *, Value> runs;
  for (auto [member, number] : numbers)
    runs[member] = parts[number];
  return runs;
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
    auto group = cast<GroupOp>(std::get<0>(key));
    auto states =
        llvm::map_to_vector(statesFor(group, std::get<1>(key), storage),
                            [&](StateOp shard) { return gather(b, group, shard, storage); });
    for (OpOperand *use : uses) {
      Operation *member =
          storage.parameter(use->get().getDefiningOp<WeightOp>().getParameterAttr());
      supply(*use, llvm::map_to_vector(states, [&](auto &runs) { return runs.at(member); }), group);
    }
    before = first;
  }
}

void readWhole(WeightOp weight, const Storage &storage) {
  ParameterOp parameter = storage.parameter(weight.getParameterAttr());
  GroupOp group = storage.groupOf(parameter);
  GraphBuilder b(weight);
  SmallVector<StateOp, 2> states = statesFor(group, weight.getType().getElementType(), storage);
  if (states.size() == 1)
    return weight.getResult().replaceAllUsesWith(
        b.read(states[0], parameter.getOffset(), shapeOf(weight)));
  auto runs = llvm::map_to_vector(states, [&](StateOp state) -> Value {
    int64_t unit = weightsPerElement(group, state);
    return b.read(state, parameter.getOffset() / unit, weight.getType().getNumElements() / unit);
  });
  for (OpOperand &use : llvm::make_early_inc_range(weight->getUses()))
    supply(use, runs, group);
}

struct ReadWeights : impl::ReadWeightsBase<ReadWeights> {
  void runOnOperation() override {
    Storage storage(getOperation());
    if (failed(storage.checkGrouped()))
      return signalPassFailure();
    for (auto task : getOperation().getOps<func::FuncOp>()) {
      gatherShardedWeights(task.front(), storage);
      for (auto weight : llvm::to_vector(task.getOps<WeightOp>())) {
        if (!weight->use_empty())
          readWhole(weight, storage);
        weight.erase();
      }
    }
  }
};

} // namespace
} // namespace lfc::passes
