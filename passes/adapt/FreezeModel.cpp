#include "dialects/graph/Model.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_FREEZEMODEL
#include "passes/Passes.h.inc"

namespace {

/// Tables, heads and routers are too sensitive, or too small, to be worth quantizing.
DenseSet<StringRef> findLayersMatrices(ModuleOp model) {
  DenseSet<StringRef> names;
  auto add = [&](Value operand) {
    if (auto weight = operand.getDefiningOp<WeightOp>())
      names.insert(weight.getParameter());
  };
  model.walk([&](Operation *op) {
    if (auto linear = dyn_cast<MatmulOp>(op); linear && layerOf(op) && !linear.getExact())
      add(linear.getRhs());
    if (auto attention = dyn_cast<SparseAttentionOp>(op); attention && attention.getUp())
      add(attention.getUp());
    if (auto experts = dyn_cast<ExpertsOp>(op)) {
      add(experts.getGateUp());
      add(experts.getDown());
    }
  });
  return names;
}

struct FreezeModel : impl::FreezeModelBase<FreezeModel> {
  using Base::Base;

  void runOnOperation() override {
    DenseSet<StringRef> quantized =
        nf4 ? findLayersMatrices(getOperation()) : DenseSet<StringRef>();
    ModelFacts facts = modelFactsOf(getOperation());
    for (auto parameter : getOperation().getOps<ParameterOp>()) {
      if (llvm::is_contained(facts.newTensors, parameter.getSymName()) ||
          !ownerOf(parameter).empty())
        continue;
      StorageKind kind =
          quantized.contains(parameter.getSymName()) ? StorageKind::Nf4 : StorageKind::Base;
      if (llvm::is_contained(facts.inMxfp4, parameter.getSymName()))
        kind = StorageKind::Mxfp4;
      parameter.setTrainingAttr(
          TrainingAttr::get(&getContext(), Optimizer::Frozen, nullptr, nullptr, nullptr, kind));
      stopBalancing(parameter);
    }
  }
};

} // namespace
} // namespace lfc::passes
