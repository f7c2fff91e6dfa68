// A *limit* of a value is a vector of offsets, from whose last entry on its rows matter to nobody:
// either a grouped matmul left them undefined, or nothing but such a matmul reads them. The first
// is found in a sweep forwards and the second in one backwards, both through fusions' bodies.
// A value may have several, since the backward pass computes its offsets anew.

#include "dialects/graph/Fusion.h"
#include "dialects/graph/GraphBuilder.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_LIMITROWS
#include "passes/Passes.h.inc"

namespace {

/// Whether each row of the operand, along its first dimension, reaches only that row of the
/// results.
bool readsRowForRow(OpOperand &operand) {
  Operation *op = operand.getOwner();
  bool keepsOrder =
      TypeSwitch<Operation *, bool>(op)
          .Case<ReshapeOp, SplitOp, ConcatOp>([](auto) { return true; })
          .Case([](BroadcastOp broadcast) {
            return llvm::equal(broadcast.getDimensions().take_front(), ArrayRef{0});
          })
          .Case([](ReduceOp reduce) { return reduce.getDimensions().front() != 0; })
          .Case([](QuantizeOp op) { return op.getScaling() == Scaling::Lines && op.getGrouped(); })
          .Default(op->hasTrait<OpTrait::Elementwise>());
  return keepsOrder && !shapeOf(operand.get()).empty() &&
         shapeOf(operand.get()).take_front() == shapeOf(op->getResult(0)).take_front();
}

using Offsets = SmallVector<Value, 2>;

/// Those that are in all of the lists.
Offsets common(ArrayRef<Offsets> lists) {
  if (lists.empty())
    return {};
  return llvm::filter_to_vector<2>(lists.front(), [&](Value offsets) {
    return llvm::all_of(lists,
                        [&](const Offsets &list) { return llvm::is_contained(list, offsets); });
  });
}

class Limits {
public:
  explicit Limits(Block &block) {
    followUndefinedRows(block);
    followUnreadRows(block);
  }

  /// The limits that all of `values` have.
  Offsets of(ValueRange values) const {
    return common(llvm::map_to_vector(values, [&](Value value) { return limits.lookup(value); }));
  }

private:
  void add(ValueRange values, const Offsets &found) {
    for (Value offsets : found)
      for (Value value : values)
        if (Offsets &known = limits[value]; !llvm::is_contained(known, offsets))
          known.push_back(offsets);
  }

  void followUndefinedRows(Block &block) {
    for (Operation &op : block) {
      if (auto gemm = dyn_cast<GroupedMatmulOp>(op)) {
        if (gemm.getMeanRows() && !gemm.getSumsRows())
          add(gemm.getResult(), {gemm.getOffsets()});
      } else if (auto fusion = dyn_cast<FusionOp>(op)) {
        Block &body = fusion.getBody().front();
        for (auto [argument, input] : llvm::zip_equal(body.getArguments(), fusion.getInputs()))
          add(argument, of(input));
        followUndefinedRows(body);
        for (OpOperand &yielded : body.getTerminator()->getOpOperands())
          add(fusion.getResult(yielded.getOperandNumber()), of(yielded.get()));
      } else if (isa<arith::SelectOp, ConcatOp>(op)) {
        // These can give undefined rows a meaning again, unless they have nothing else to offer.
        if (llvm::all_of(op.getOpOperands(), readsRowForRow))
          add(op.getResults(), of(op.getOperands().drop_front(isa<arith::SelectOp>(op))));
      } else {
        for (OpOperand &operand : op.getOpOperands())
          if (readsRowForRow(operand))
            add(op.getResults(), of(operand.get()));
      }
    }
  }

  Offsets limitsOfUse(OpOperand &use) const {
    Operation *op = use.getOwner();
    unsigned number = use.getOperandNumber();
    if (auto gemm = dyn_cast<GroupedMatmulOp>(op)) {
      bool hasRows = number < (gemm.getSumsRows() ? 2 : 1) ||
                     (isFp8(gemm.getLhs()) && use.get() == gemm.getScales().front());
      return gemm.getMeanRows() && hasRows ? Offsets{gemm.getOffsets()} : Offsets();
    }
    if (auto fusion = dyn_cast<FusionOp>(op))
      return of(fusion.getBody().getArgument(number));
    if (isa<YieldOp>(op) && isa<FusionOp>(op->getParentOp()))
      return of(op->getParentOp()->getResult(number));
    return readsRowForRow(use) ? of(op->getResults()) : Offsets();
  }

  /// Integers are left out: a kernel may run a little past its limit, and take them for addresses.
  void inferFromUses(ValueRange values) {
    for (Value value : values)
      if (auto type = dyn_cast<ShapedType>(value.getType());
          type && type.getElementType().isFloat())
        add(value, common(llvm::map_to_vector(value.getUses(),
                                              [&](OpOperand &use) { return limitsOfUse(use); })));
  }

  void followUnreadRows(Block &block) {
    for (Operation &op : llvm::reverse(block)) {
      inferFromUses(op.getResults());
      if (auto fusion = dyn_cast<FusionOp>(op))
        followUnreadRows(fusion.getBody().front());
    }
    inferFromUses(block.getArguments());
  }

  DenseMap<Value, Offsets> limits;
};

/// Whether no command that fills `value` comes as late as `op`.
bool isReadyBefore(Value value, Operation *op) {
  Operation *source = sourceOf(value).getDefiningOp();
  return !source || source->getNumOperands() == 0 || source->isBeforeInBlock(op);
}

/// What another task makes of such a value cannot be seen from here. It has the same rows as the
/// other results of its fusion, and shares their limits.
bool isOnlySaved(Value value) { return llvm::all_of(value.getUsers(), llvm::IsaPred<WriteOp>); }

void limit(FusionOp fusion, Tensor count, int64_t runs) {
  fusion.getInputsMutable().append(count);
  fusion.getBody().addArgument(count.getType(), count.getLoc());
  fusion.setLimit(runs);
}

void limitFusions(Block &block) {
  Limits limits(block);
  for (auto fusion : block.getOps<FusionOp>()) {
    GraphBuilder b(fusion);
    if (ExtentAttr extent = extentOf(fusion)) {
      limit(fusion, b.sizeOf(extent), extent.getSize());
      continue;
    }
    Offsets usable =
        limits.of(llvm::filter_to_vector(ValueRange(fusion.getResults()), [&](Value result) {
          return !limits.of(result).empty() || !isOnlySaved(result);
        }));
    llvm::erase_if(usable, [&](Value offsets) { return !isReadyBefore(offsets, fusion); });
    Block &body = fusion.getBody().front();
    if (usable.empty() || !body.getOps<StripSumOp>().empty())
      continue;
    limit(fusion, b(usable[0]).split(0, {shapeOf(usable[0])[0] - 1, 1}).back().reshape({}),
          FusionAnalysis(body).getDomain().shape.front());
  }
  hoistDefinitions(block);
}

struct LimitRows : impl::LimitRowsBase<LimitRows> {
  void runOnOperation() override {
    for (Block *block : blocksOf(getOperation()))
      limitFusions(*block);
  }
};

} // namespace
} // namespace lfc::passes
