#include "passes/BlockUtils.h"

#include "dialects/exec/Exec.h"

#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace lfc::passes {

static Location recipeLocation(MLIRContext *context) {
  return NameLoc::get(StringAttr::get(context, "the recipe"));
}

InFlightDiagnostic refuseRecipe(MLIRContext *context) { return emitError(recipeLocation(context)); }

bool isRefusal(const Diagnostic &diagnostic) {
  return diagnostic.getLocation() == recipeLocation(diagnostic.getLocation().getContext());
}

graph::ParameterOp parameterBehind(Value value, const SymbolTable &symbols) {
  auto weight = value ? value.getDefiningOp<graph::WeightOp>() : nullptr;
  return weight ? symbols.lookup<graph::ParameterOp>(weight.getParameter()) : nullptr;
}

SmallVector<Block *> blocksOf(Operation *task) {
  SmallVector<Block *> blocks = {&task->getRegion(0).front()};
  for (Operation &op : *blocks.front())
    if (isa<dist::RepeatOp, exec::RepeatOp>(op))
      blocks.push_back(&op.getRegion(0).front());
  return blocks;
}

void eraseUnused(Block &block) {
  // A worklist, and not one backward sweep, since users may still precede their definitions.
  llvm::SetVector<Operation *> candidates;
  candidates.insert_range(llvm::make_pointer_range(block));
  while (!candidates.empty()) {
    Operation *op = candidates.pop_back_val();
    if (!isOpTriviallyDead(op))
      continue;
    for (Value operand : op->getOperands())
      if (Operation *definition = operand.getDefiningOp())
        candidates.insert(definition);
    op->erase();
  }
}

void hoistDefinitions(Block &block) {
  DenseSet<Operation *> seen;
  SmallVector<Operation *> order;
  SmallVector<std::pair<Operation *, unsigned>> stack; // an op, and its next operand to visit
  for (Operation &root : block) {
    if (seen.insert(&root).second)
      stack.emplace_back(&root, 0);
    while (!stack.empty()) {
      auto &[op, next] = stack.back();
      if (next == op->getNumOperands()) {
        order.push_back(stack.pop_back_val().first);
        continue;
      }
      Operation *definition = op->getOperand(next++).getDefiningOp();
      if (definition && seen.insert(definition).second)
        stack.emplace_back(definition, 0);
    }
  }
  for (Operation *op : order)
    op->moveBefore(&block, block.end());
}

} // namespace lfc::passes
