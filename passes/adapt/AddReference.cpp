#include "dialects/graph/GraphBuilder.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDREFERENCE
#include "passes/Passes.h.inc"

namespace {

/// The parameter that stands for this one in the reference, which is declared at its first use.
StringAttr frozenCopyOf(ParameterOp parameter, SymbolTable &symbols) {
  if (optimizerOf(parameter) == Optimizer::Frozen)
    return parameter.getSymNameAttr();
  OpBuilder b(parameter);
  StringAttr name = b.getStringAttr(referenceOwner + "/" + parameter.getSymName());
  if (symbols.lookup(name))
    return name;
  SegmentAttr own = firstSegmentOf(parameter);
  auto segment = SegmentAttr::get(b.getContext(), name, own.getShape(), own.getOffset(),
                                  own.getMean(), own.getDeviation(), own.getZeroRow(),
                                  own.getAliases(), nullptr, own.getMatrices(), own.getDraw());
  symbols.insert(ParameterOp::create(b, parameter.getLoc(), name.getValue(), parameter.getType(),
                                     parameter.getAxes(), b.getArrayAttr(segment), nullptr, 0,
                                     nullptr, nullptr, frozenFor(b.getContext(), referenceOwner)));
  return name;
}

/// The ops that a value follows from, in their order.
SmallVector<Operation *> sliceOf(Value value) {
  Block &block = *value.getParentBlock();
  DenseSet<Operation *> needed = {value.getDefiningOp()};
  SmallVector<Operation *> slice;
  for (Operation &op : llvm::reverse(block))
    if (needed.contains(&op)) {
      slice.push_back(&op);
      for (Value operand : op.getOperands())
        needed.insert(operand.getDefiningOp());
    }
  std::ranges::reverse(slice);
  return slice;
}

void expand(ReferenceOp reference, SymbolTable &symbols) {
  SmallVector<Operation *> slice = sliceOf(reference.getInput());
  OpBuilder b(slice.front());
  IRMapping mapping;
  for (std::optional<int64_t> layer; Operation *op : slice) {
    if (std::exchange(layer, layerOf(op)) != layerOf(op))
      b.setInsertionPoint(op);
    if (auto weight = dyn_cast<WeightOp>(b.clone(*op, mapping)))
      weight.setParameter(
          frozenCopyOf(symbols.lookup<ParameterOp>(weight.getParameter()), symbols));
  }
  reference.replaceAllUsesWith(mapping.lookup(reference.getInput()));
  reference.erase();
}

struct AddReference : impl::AddReferenceBase<AddReference> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    for (auto task : getOperation().getOps<func::FuncOp>())
      for (auto reference : llvm::to_vector(task.getOps<ReferenceOp>()))
        expand(reference, symbols);
  }
};

} // namespace
} // namespace lfc::passes
