#include "passes/optimizer/Storage.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

Storage::Storage(ModuleOp module) : mesh(module), module(module), symbols(module) {
  for (auto group : module.getOps<GroupOp>())
    members.try_emplace(group);
  for (auto parameter : module.getOps<ParameterOp>())
    if (parameter.getGroupAttr())
      members[groupOf(parameter)].push_back(parameter);
  for (auto &[group, parameters] : members)
    llvm::sort(parameters,
               [](ParameterOp a, ParameterOp b) { return a.getOffset() < b.getOffset(); });
}

SmallVector<GroupOp> Storage::groupsOn(int64_t pipelineRank) const {
  return llvm::filter_to_vector(ModuleOp(module).getOps<GroupOp>(), [&](GroupOp group) {
    return llvm::is_contained(group.getRanks(), pipelineRank);
  });
}

StateOp Storage::output(GraphBuilder &builder, StringRef name, int64_t length, StringAttr per) {
  if (auto known = symbols.lookup<StateOp>(name))
    return known;
  StateOp state =
      builder.declareState(module, name, length, builder.getF32Type(), MemoryKind::Other);
  state.setOutput(true);
  state.setPerAttr(per);
  symbols.insert(state);
  return state;
}

StateOp Storage::accumulatorOf(GraphBuilder &builder, GroupOp group) {
  if (group.getShards() == 1)
    return state(group.getGradientsAttr());
  std::string name = (group.getSymName() + ".accumulator").str();
  if (!symbols.lookup(name))
    symbols.insert(builder.declareState(module, name, group.getLength(), gradientTypeOf(group),
                                        MemoryKind::Gradients));
  return symbols.lookup<StateOp>(name);
}

void Storage::writeCopies(GroupOp group, Tensor masters) const {
  GraphBuilder &b = masters.getBuilder();
  auto gather = [&](Tensor shard) {
    return collective(dist::CollectiveKind::AllGather, shard, channelOf(group, "weights"));
  };
  if (group.getGatheredAttr()) {
    masters = gather(masters);
    b.write(state(group.getGatheredAttr()), 0, masters);
  }
  if (group.getComputeAttr()) {
    StateOp compute = state(group.getComputeAttr());
    Tensor narrow = masters.to(b.getBF16Type());
    b.write(compute, 0, narrow.shape() == compute.getType().getShape() ? narrow : gather(narrow));
  }
}

LogicalResult Storage::checkGrouped() {
  for (auto parameter : module.getOps<ParameterOp>())
    if (!parameter.getGroupAttr())
      return parameter.emitOpError() << "has no group; run group-parameters first";
  return success();
}

void declareOptimizerState(GraphBuilder &builder, GroupOp group, ArrayRef<StringRef> names) {
  auto declare = [&](StringRef name, Type element) {
    return FlatSymbolRefAttr::get(
        builder.declareState(group->getParentOfType<ModuleOp>(), group.getSymName() + "." + name,
                             group.getShardLength(), element, MemoryKind::Optimizer));
  };
  FlatSymbolRefAttr words = group.getPacked() ? declare("packed", builder.getI32Type()) : nullptr;
  NamedAttrList states;
  for (StringRef name : names)
    states.set(name, words ? words : declare(name, builder.getF32Type()));
  group.setOptimizerAttr(states.getDictionary(builder.getContext()));
}

Tensor layFlat(GraphBuilder &builder, int64_t length, ArrayRef<std::pair<int64_t, Tensor>> pieces) {
  SmallVector<Tensor> parts;
  Type element = pieces.front().second.element();
  int64_t end = 0;
  auto padTo = [&](int64_t offset) {
    if (offset > end)
      parts.push_back(builder.constant(RankedTensorType::get(offset - end, element), 0));
  };
  for (auto [offset, piece] : pieces) {
    padTo(offset);
    parts.push_back(builder(piece).flattened());
    end = offset + parts.back().shape()[0];
  }
  padTo(length);
  return concat(parts, 0);
}

Tensor isStepFinite(Tensor norm, Tensor loss) {
  return less(norm + loss.apply<math::AbsFOp>(), norm.filled(INFINITY));
}

func::FuncOp beginTaskIn(GraphBuilder &builder, ModuleOp module, StringRef entry,
                         int64_t pipelineRank, StringRef name) {
  bool alone = dist::Mesh(module).pipelineRanks() == 1;
  func::FuncOp task =
      builder.beginTask(module, alone ? name.str() : (name + "." + Twine(pipelineRank)).str());
  exec::appendStep(exec::entryOf(module, entry, pipelineRank), exec::Action::Run, task);
  return task;
}

} // namespace lfc::passes
