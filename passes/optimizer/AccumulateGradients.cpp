#include "mlir/IR/Matchers.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/optimizer/Storage.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ACCUMULATEGRADIENTS
#include "passes/Passes.h.inc"

namespace {

/// sum + term. A term that is built up in place, from nothing, starts from the sum instead.
Tensor addInPlace(Tensor sum, Tensor term) {
  auto isOnlyATerm = [](Operation *op) {
    return isa_and_present<MatmulOp, ScatterAddOp>(op) && op->hasOneUse();
  };
  Operation *start = term.getDefiningOp(), *sumOp = sum.getDefiningOp();
  while (isOnlyATerm(start) && initOf(start) &&
         !matchPattern(initOf(start)->get(), m_AnyZeroFloat()))
    start = initOf(start)->get().getDefiningOp();
  if (!isOnlyATerm(start) || !sumOp)
    return sum + term;
  if (isa<ReadOp>(sumOp))
    sumOp->moveBefore(start);
  else if (!sumOp->isBeforeInBlock(start))
    return sum + term;

  if (auto product = dyn_cast<MatmulOp>(start))
    product.getInitMutable().assign(sum);
  else
    initOf(start)->set(sum);
  return term;
}

/// Replaces a task's accumulations and reports by one write of each total.
void writeTotals(func::FuncOp task, bool first, Storage &storage) {
  using Place = std::pair<Operation *, int64_t>; // a state and an offset
  llvm::MapVector<Place, SmallVector<Operation *>> terms;
  GraphBuilder b(task.getContext());
  for (Operation &op : task.front()) {
    if (auto report = dyn_cast<ReportOp>(op))
      terms[{storage.output(b, report.getOutput()), 0}].push_back(&op);
    if (auto accumulate = dyn_cast<AccumulateOp>(op)) {
      ParameterOp parameter = storage.parameter(accumulate.getParameterAttr());
      StateOp gradients = storage.state(storage.groupOf(parameter).getGradientsAttr());
      terms[{gradients, parameter.getOffset()}].push_back(&op);
    }
  }

  for (auto &[place, ops] : terms) {
    auto state = cast<StateOp>(place.first);
    Tensor sum;
    for (Operation *op : ops) {
      b.setInsertionPoint(op);
      b.actFor(op);
      Tensor term = b(op->getOperand(0));
      if (!sum && !first)
        sum = b.read(state, place.second, term.shape());
      sum = sum ? addInPlace(sum, term) : term;
    }
    b.write(state, place.second, sum);
    for (Operation *op : ops)
      op->erase();
  }
  eraseUnused(task.front());
}

struct AccumulateGradients : impl::AccumulateGradientsBase<AccumulateGradients> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    Storage storage(module);
    if (failed(storage.checkGrouped()))
      return signalPassFailure();
    for (auto task : llvm::to_vector(module.getOps<func::FuncOp>())) {
      StringRef entry = task.getName();
      task.setName((entry + ".first").str());
      appendToEntry(module, entry, task);
      if (microBatches > 1) {
        OpBuilder builder(task.getContext());
        builder.setInsertionPointAfter(task);
        auto next = cast<func::FuncOp>(builder.clone(*task));
        next.setName((entry + ".next").str());
        writeTotals(next, false, storage);
        appendToEntry(module, entry, next, llvm::to_vector(llvm::seq<int64_t>(1, microBatches)));
      }
      writeTotals(task, true, storage);
    }
  }
};

} // namespace
} // namespace lfc::passes
