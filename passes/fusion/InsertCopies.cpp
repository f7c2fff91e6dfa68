#include "dialects/graph/Fusion.h"
#include "dialects/graph/GraphBuilder.h"
#include "passes/Passes.h"
#include "passes/memory/Placement.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_INSERTCOPIES
#include "passes/Passes.h.inc"

namespace {

/// Operands that are computed straight into their user's memory.
bool isPlaced(OpOperand &operand) {
  return (isa<WriteOp, ConcatOp>(operand.getOwner()) && !interleaves(operand.getOwner())) ||
         isInit(operand);
}

bool needsDenseMemory(Operation *op) {
  auto call = dyn_cast_if_present<LibraryCall>(op);
  return call && call.needsDenseMemory();
}

/// Whether the parts of a split or a concatenation are dense, if the whole is.
bool cutsWholeRuns(Value whole, int64_t dimension) {
  return rowsBefore(shapeOf(whole), dimension) == 1;
}

bool isDenseView(Value value) {
  for (Operation *op = value.getDefiningOp(); isView(op); op = op->getOperand(0).getDefiningOp())
    if (auto split = dyn_cast<SplitOp>(op);
        split && !cutsWholeRuns(split.getInput(), split.getDimension()))
      return false;
  return true;
}

/// Whether `op`, or anything that reaches its results by way of ops that `passes`, `matches`.
bool anyUser(Operation *op, function_ref<bool(Operation *)> passes,
             function_ref<bool(Operation *)> matches) {
  for (SmallVector<Operation *> users = {op}; !users.empty();) {
    Operation *user = users.pop_back_val();
    if (matches(user))
      return true;
    if (user == op || passes(user))
      llvm::append_range(users, user->getUsers());
  }
  return false;
}

/// Whether what `user` places may end up with gaps between its rows.
bool mayLeaveGaps(Operation *user) {
  return isa<ConcatOp>(user) &&
         anyUser(user, llvm::IsaPred<ConcatOp, ReshapeOp>, [](Operation *op) {
           auto concat = dyn_cast<ConcatOp>(op);
           return concat && !cutsWholeRuns(concat, concat.getDimension());
         });
}

/// Whether `fine` only splits dimensions of `coarse`, so that any strides of that one suit it too.
bool refines(ArrayRef<int64_t> fine, ArrayRef<int64_t> coarse) {
  if (columnsOf(coarse) == 1 && columnsOf(fine) > 1) // whose last stride would not be 1
    return false;
  int64_t reached = 1, needed = 1;
  for (int64_t size : coarse) {
    for (needed *= size; reached < needed; fine = fine.drop_front())
      reached *= fine.front();
    if (reached != needed)
      return false;
  }
  return true;
}

/// Whether a reshape of `op`'s result joins rows that lie apart once it is a concat's `operand`.
bool joinsRows(Operation *op, OpOperand &operand) {
  auto concat = cast<ConcatOp>(operand.getOwner());
  const int64_t elements = typeOf(operand.get()).getNumElements();
  const int64_t rows = rowsBefore(shapeOf(concat), concat.getDimension());
  return anyUser(op, llvm::IsaPred<ReshapeOp>, [&](Operation *user) {
    auto reshape = dyn_cast<ReshapeOp>(user);
    return reshape && reshape.getType().getNumElements() == elements &&
           !refines(shapeOf(reshape), {rows, elements / rows});
  });
}

/// Whether all else that uses a state's old value has run by the time of the library call `last`.
/// Nothing is fused across that.
bool isLastToRead(Value value, Operation *last) {
  return value.getDefiningOp<ReadOp>() && isLibraryCall(last) &&
         llvm::count(last->getOperands(), value) == 1 &&
         llvm::all_of(value.getUsers(), [&](Operation *user) {
           return user == last || (isComputing(user) && user->getBlock() == last->getBlock() &&
                                   user->isBeforeInBlock(last));
         });
}

struct InsertCopies : impl::InsertCopiesBase<InsertCopies> {
  void runOnOperation() override {
    Block &block = getOperation().front();
    for (auto boundary : llvm::make_early_inc_range(block.getOps<BoundaryOp>())) {
      boundary.getResult().replaceAllUsesWith(boundary.getInput());
      boundary.erase();
    }

    DenseSet<Attribute> written;
    for (auto write : block.getOps<WriteOp>())
      written.insert(write.getStateAttr());
    DenseSet<Value> placed;
    getOperation().walk<WalkOrder::PreOrder>([&](Operation *op) {
      for (OpOperand &operand : op->getOpOperands()) {
        auto isReadable = [&](Value value) {
          return liesInMemory(value) && layoutOfView(value) &&
                 (!needsDenseMemory(op) || isDenseView(value));
        };
        bool fine = isPlaced(operand) ? claim(operand, placed, written)
                                      : !isLibraryCall(op) || isReadable(operand.get());
        if (fine)
          continue;
        GraphBuilder b(op);
        operand.set(b(operand.get()).apply<CopyOp>());
      }
    });
  }

  /// A value can be computed into one place only, and an `init` is lost to its other users. So a
  /// state can be one only if it is among those that the task has `written`, and the result is
  /// written as it lies.
  static bool claim(OpOperand &operand, DenseSet<Value> &placed,
                    const DenseSet<Attribute> &written) {
    bool overwritten = isInit(operand);
    Value value = operand.get();
    // Any shape suits a state, which is dense.
    while ((value.hasOneUse() || isa<WriteOp>(operand.getOwner())) &&
           value.getDefiningOp<ReshapeOp>())
      value = value.getDefiningOp()->getOperand(0);
    Operation *op = value.getDefiningOp();
    if (overwritten && !value.hasOneUse() && !isLastToRead(value, operand.getOwner()))
      return false;
    if (op && mayLeaveGaps(operand.getOwner()) &&
        (anyUser(op, isView, needsDenseMemory) || joinsRows(op, operand) ||
         !refines(shapeOf(value), shapeOf(operand.get()))))
      return false;
    bool computed = isComputing(op) || isLibraryCall(op) || isa_and_present<ConcatOp>(op);
    auto read = dyn_cast_if_present<ReadOp>(op);
    bool isTotal =
        op ? read && written.contains(read.getStateAttr()) &&
                 anyUser(operand.getOwner(), std::not_fn(isComputing), llvm::IsaPred<WriteOp>)
           : isa<dist::RepeatOp>(operand.getOwner()->getParentOp());
    return (computed || (overwritten && isTotal)) && placed.insert(value).second;
  }
};

} // namespace
} // namespace lfc::passes
