#include "passes/Passes.h"
#include "passes/optimizer/Storage.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_GROUPPARAMETERS
#include "passes/Passes.h.inc"

namespace {

/// In elements: 256 bytes of bf16.
constexpr int64_t parameterAlignment = 128;

void declareGroup(ModuleOp module, bool decayed, ArrayRef<ParameterOp> members,
                  const DenseSet<StringAttr> &rounded) {
  StringRef name = decayed ? "decayed" : "undecayed";
  int64_t length = 0;
  bool needsCopy = false;
  for (ParameterOp member : members) {
    member.setGroup(name);
    member.setOffset(length);
    length += llvm::alignTo(member.getType().getNumElements(), parameterAlignment);
    needsCopy |= rounded.contains(member.getSymNameAttr());
  }
  length = llvm::alignTo(length, groupRowLength);

  GraphBuilder b(module.getContext());
  auto state = [&](StringRef role, Type element, MemoryKind kind) {
    return FlatSymbolRefAttr::get(b.declareState(module, name + "." + role, length, element, kind));
  };
  auto masters = state("masters", b.getF32Type(), MemoryKind::Weights);
  auto gradients = state("gradients", b.getF32Type(), MemoryKind::Gradients);
  auto compute = needsCopy ? state("compute", b.getBF16Type(), MemoryKind::Weights) : nullptr;
  b.setInsertionPointToStart(module.getBody());
  GroupOp::create(b, name, decayed, masters.getValue(), gradients.getValue(), compute, nullptr);
}

struct GroupParameters : impl::GroupParametersBase<GroupParameters> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SmallVector<WeightOp> weights;
    DenseSet<StringAttr> rounded;
    module.walk([&](WeightOp weight) {
      weights.push_back(weight);
      if (weight.getType().getElementType().isBF16())
        rounded.insert(weight.getParameterAttr().getAttr());
    });

    llvm::MapVector<int, SmallVector<ParameterOp>> byDecay;
    for (auto parameter : module.getOps<ParameterOp>())
      byDecay[parameter.getType().getRank() >= 2].push_back(parameter);
    for (auto &[decayed, members] : byDecay)
      declareGroup(module, decayed, members, rounded);

    Storage storage(module);
    for (WeightOp weight : weights) {
      ParameterOp parameter = storage.parameter(weight.getParameterAttr());
      GroupOp group = storage.groupOf(parameter);
      bool narrow = weight.getType().getElementType().isBF16();
      StateOp state = storage.state(narrow ? group.getComputeAttr() : group.getMastersAttr());
      GraphBuilder b(weight);
      weight.getResult().replaceAllUsesWith(b.read(state, parameter.getOffset(), shapeOf(weight)));
      weight.erase();
    }
  }
};

} // namespace
} // namespace lfc::passes
