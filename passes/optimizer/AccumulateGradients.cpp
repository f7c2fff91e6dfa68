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
  auto isOnlyATerm = [](Value value) {
    return isa_and_present<MatmulOp, GroupedMatmulOp, ScatterAddOp, dist::RepeatOp>(
               value.getDefiningOp()) &&
           value.hasOneUse();
  };
  Value first = term;
  while (isOnlyATerm(first) && initOf(first) &&
         !matchPattern(initOf(first)->get(), m_AnyZeroFloat()))
    first = initOf(first)->get();
  Operation *start = first.getDefiningOp(), *sumOp = sum.getDefiningOp();
  if (!isOnlyATerm(first) || !sumOp)
    return sum + term;
  if (isa<ReadOp>(sumOp))
    sumOp->moveBefore(start);
  else if (!sumOp->isBeforeInBlock(start))
    return sum + term;
  TypeSwitch<Operation *>(start)
      .Case<MatmulOp, GroupedMatmulOp>([&](auto matmul) { matmul.getInitMutable().assign(sum); })
      .Default([&](Operation *) { initOf(first)->set(sum); });
  return term;
}

/// `term` in bf16, added to `sum` if there is one, and rounded once. A single matmul does all of
/// that itself; any other term passes through memory in f32.
Tensor addRounded(Tensor sum, Tensor term) {
  Type narrow = term.getBuilder().getBF16Type();
  auto matmul = term.getDefiningOp<MatmulOp>();
  if (!matmul || !term.hasOneUse() || matmul.getInit() || matmul.getBias() ||
      narrowResultOf(matmul.getLhs()) != narrow)
    return (sum ? sum.widened() + term : term).to(narrow);
  term.setType(typeOf(term).clone(narrow));
  return sum ? addInPlace(sum, term) : term;
}

/// The accumulations and reports of a task, by what they add to: a parameter or an output's state.
using Terms = llvm::MapVector<Operation *, SmallVector<Operation *>>;

Terms termsOf(func::FuncOp task, Storage &storage) {
  Terms terms;
  GraphBuilder b(task.getContext());
  for (Operation &op : task.front()) {
    if (auto report = dyn_cast<ReportOp>(op))
      terms[storage.output(b, report.getOutput(), report.getValue().getType().getNumElements(),
                           report.getPerAttr())]
          .push_back(&op);
    if (auto accumulate = dyn_cast<AccumulateOp>(op))
      terms[storage.parameter(accumulate.getParameterAttr())].push_back(&op);
  }
  return terms;
}

/// Whether a group's gradients are summed over ranks once a step, or for each micro-batch.
bool isReducedOnce(GroupOp group) { return !group.getSummed().empty() && group.getZero() < 2; }
bool isReducedEachTime(GroupOp group) { return group.getZero() >= 2; }

/// The totals that one run of a task is the first of its step to add to, and the last.
struct Moment {
  DenseSet<Operation *> begins, ends;
};

/// Sums a bucket over its ranks, into each one's shard.
void reduce(GraphBuilder &b, GroupOp group, Tensor bucket, bool begins, Storage &storage) {
  StateOp gradients = storage.state(group.getGradientsAttr());
  if (group.getZero() == 1 && !begins)
    b.write(storage.accumulatorOf(b, group), 0, bucket);
  Tensor total = collective(group.getZero() == 0 ? dist::CollectiveKind::AllReduce
                                                 : dist::CollectiveKind::ReduceScatter,
                            bucket, storage.channelOf(group, "gradients"));
  if (isReducedEachTime(group) && !begins)
    total = (b.read(gradients, 0, total.shape()).widened() + total.widened()).to(total.element());
  b.write(gradients, 0, total);
}

/// Replaces a task's accumulations and reports by one write of each total, or of each bucket.
void writeTotals(func::FuncOp task, const Moment &moment, Storage &storage) {
  struct Bucket {
    SmallVector<std::pair<int64_t, Tensor>> sums;
    Operation *lastTerm = nullptr;
    bool begins = false;
  };
  llvm::MapVector<GroupOp, Bucket> buckets;
  GraphBuilder b(task.getContext());
  Terms terms = termsOf(task, storage);
  for (auto &[total, ops] : terms) {
    auto parameter = dyn_cast<ParameterOp>(total);
    GroupOp group = parameter ? storage.groupOf(parameter) : nullptr;
    int64_t offset = parameter ? parameter.getOffset() : 0;
    auto state = [&] { return group ? storage.accumulatorOf(b, group) : cast<StateOp>(total); };
    bool begins = moment.begins.contains(total), eachTime = group && isReducedEachTime(group);
    bool continues = !begins && !eachTime;
    bool isNarrow = group && storage.gradientTypeOf(group).isBF16();

    Tensor sum;
    for (Operation *op : ops) {
      b.setInsertionPoint(op);
      b.actFor(op);
      Tensor term = b(op->getOperand(0));
      if (!sum && continues && !isNarrow)
        sum = b.read(state(), offset, term.shape());
      sum = sum ? addInPlace(sum, term) : term;
    }
    if (isNarrow)
      sum = addRounded(continues ? b.read(state(), offset, sum.shape()) : Tensor(), sum);
    if (!eachTime && !moment.ends.contains(total)) {
      b.write(state(), offset, sum);
      continue;
    }
    Bucket &bucket = buckets[group];
    bucket.sums.emplace_back(offset, sum);
    bucket.begins = begins;
    if (!bucket.lastTerm || bucket.lastTerm->isBeforeInBlock(ops.back()))
      bucket.lastTerm = ops.back();
  }

  for (auto &[group, bucket] : buckets) {
    b.setInsertionPoint(bucket.lastTerm);
    b.actFor(bucket.lastTerm);
    llvm::sort(bucket.sums, llvm::less_first());
    reduce(b, group, layFlat(b, group.getLength(), bucket.sums), bucket.begins, storage);
  }
  for (auto &[total, ops] : terms)
    for (Operation *op : ops)
      op->erase();
  eraseUnused(task.front());
}

/// Gives each of an entry's tasks a variant for each moment in which it runs.
void specialize(exec::EntryOp entry, const SymbolTable &symbols, Storage &storage) {
  llvm::MapVector<func::FuncOp, SmallVector<exec::StepOp>> runs;
  for (auto step : entry.getOps<exec::StepOp>())
    if (step.getAction() == exec::Action::Run)
      runs[symbols.lookup<func::FuncOp>(step.getSubjectAttr().getAttr())].push_back(step);

  DenseMap<Operation *, std::pair<exec::StepOp, exec::StepOp>> spans; // of each total
  for (auto &[task, steps] : runs)
    for (auto &[total, ops] : termsOf(task, storage)) {
      auto &[first, last] = spans.try_emplace(total, steps.front(), steps.back()).first->second;
      if (last->isBeforeInBlock(steps.back()))
        last = steps.back();
    }
  DenseMap<Operation *, Moment> moments; // of the steps that are not like any other
  for (auto &[total, span] : spans) {
    moments[span.first].begins.insert(total);
    if (auto parameter = dyn_cast<ParameterOp>(total);
        parameter && isReducedOnce(storage.groupOf(parameter)))
      moments[span.second].ends.insert(total);
  }

  for (auto &[task, steps] : runs) {
    if (termsOf(task, storage).empty())
      continue;
    OpBuilder builder(task);
    llvm::StringMap<FlatSymbolRefAttr> variants;
    for (exec::StepOp step : steps) {
      StringRef suffix = !moments.contains(step) ? ".next"
                         : step == steps.front() ? ".first"
                                                 : ".last";
      FlatSymbolRefAttr &name = variants[suffix];
      if (!name) {
        auto variant = cast<func::FuncOp>(builder.clone(*task));
        variant.setName((task.getName() + suffix).str());
        if (suffix == ".last")
          variant->setDiscardableAttr(dist::closesKey, builder.getUnitAttr());
        writeTotals(variant, moments.lookup(step), storage);
        name = FlatSymbolRefAttr::get(variant);
      }
      step.setSubjectAttr(name);
    }
    task.erase();
  }
}

struct AccumulateGradients : impl::AccumulateGradientsBase<AccumulateGradients> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    Storage storage(module);
    if (failed(storage.checkGrouped()))
      return signalPassFailure();
    SymbolTable symbols(module);
    for (auto entry : module.getOps<exec::EntryOp>())
      specialize(entry, symbols, storage);
  }
};

} // namespace
} // namespace lfc::passes
