#include "dialects/graph/Fusion.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/SmallPtrSet.h"

using namespace mlir;

namespace lfc::graph {
namespace {

bool isElementwise(Operation *op) {
  return op->hasTrait<OpTrait::Elementwise>() || isa<RandomAtOp>(op);
}

bool isRowReduction(Operation *op) {
  auto reduce = dyn_cast<ReduceOp>(op);
  return reduce && reduce.isRowReduction();
}

/// Whether `op` consumes a sweep of its operand. Any other reduction is a loop inside an element.
bool reducesDomain(Operation *op) { return isRowReduction(op) || isa<StripSumOp>(op); }

bool sweepsOperands(Operation *op) {
  return reducesDomain(op) || interleaves(op) || isa<QuantizeOp>(op);
}

ArrayRef<int64_t> sweptShape(Operation *op) {
  return shapeOf(sweepsOperands(op) ? op->getOperand(0) : op->getResult(0));
}

/// Whether the free ops that lead to `operand` read their source at the same element or, with
/// `rowRank` dimensions of rows, repeat it along the row.
bool readsInPlace(Value operand, size_t rowRank) {
  for (Operation *op = operand.getDefiningOp(); isFree(op);
       op = op->getOperand(0).getDefiningOp()) {
    auto broadcast = dyn_cast<BroadcastOp>(op);
    bool alongRow = broadcast && shapeOf(broadcast).size() == rowRank + 1 &&
                    llvm::equal(broadcast.getDimensions(), llvm::seq<int64_t>(rowRank));
    if (!alongRow && !isElementwise(op))
      return false;
  }
  return true;
}

SmallVector<Operation *> computingOps(Block &body) {
  SmallVector<Operation *> ops;
  for (Operation &op : body)
    if (isComputing(&op))
      ops.push_back(&op);
  return ops;
}

bool sameTensors(TypeRange first, TypeRange second) {
  return llvm::equal(first, second, [](Type a, Type b) {
    auto x = dyn_cast<ShapedType>(a), y = dyn_cast<ShapedType>(b);
    return x && y && x.getShape() == y.getShape() && x.getElementType() == y.getElementType();
  });
}

bool canBeLimited(const Domain &domain, TypeRange inputs, int64_t runs) {
  auto count = inputs.empty() ? nullptr : cast<ShapedType>(inputs.back());
  return count && count.getRank() == 0 && count.getElementType().isInteger(32) && runs > 0 &&
         ShapedType::getNumElements(domain.shape) % runs == 0 && domain.tiledMatrices <= 1;
}

} // namespace

bool isLibraryCall(Operation *op) { return isa_and_present<LibraryCall>(op); }

bool isView(Operation *op) { return isa_and_present<ReshapeOp, SplitOp>(op); }

bool isFree(Operation *op) {
  return isView(op) ||
         isa_and_present<BroadcastOp, IotaOp, RandomOp, arith::ConstantOp, arith::ExtFOp>(op);
}

bool interleaves(Operation *op) {
  auto concat = dyn_cast_if_present<ConcatOp>(op);
  return concat && concat.getParts().size() == 2 && columnsOf(shapeOf(concat)) == 2 &&
         concat.getDimension() + 1 == concat.getType().getRank();
}

bool isComputing(Operation *op) {
  return op && !isFree(op) &&
         (isElementwise(op) || interleaves(op) ||
          isa<SliceOp, ReduceOp, StripSumOp, EmbeddingOp, QuantizeOp>(op));
}

Value sourceOf(Value value) {
  for (Operation *op = value.getDefiningOp(); isFree(op); op = value.getDefiningOp()) {
    if (op->getNumOperands() == 0)
      return nullptr;
    value = op->getOperand(0);
  }
  return value;
}

bool liesInMemory(Value value) {
  while (isView(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return !isFree(value.getDefiningOp());
}

std::optional<Domain> commonDomain(ArrayRef<Operation *> ops) {
  Domain domain;
  bool hasRowReduction = false;
  for (Operation *op : ops) {
    if (sweptShape(op).size() > domain.shape.size())
      domain.shape = Shape(sweptShape(op));
    hasRowReduction |= isRowReduction(op);
    domain.byRows |= reducesDomain(op);
    if (isa<StripSumOp>(op)) {
      int64_t strips = shapeOf(op->getResult(0)).front();
      if (domain.strips != 0 && domain.strips != strips)
        return std::nullopt;
      domain.strips = strips;
    }
    if (auto quantize = dyn_cast<QuantizeOp>(op)) {
      if (domain.tiledMatrices != 0 && domain.tiledMatrices != quantize.getMatrices())
        return std::nullopt;
      domain.tiledMatrices = quantize.getMatrices();
    }
  }
  bool byTiles = domain.tiledMatrices != 0;
  if (byTiles && domain.byRows)
    return std::nullopt;

  ArrayRef<int64_t> shape = domain.shape;
  llvm::SmallPtrSet<Operation *, 32> members(ops.begin(), ops.end());
  for (Operation *op : ops) {
    bool perRow = hasRowReduction && isElementwise(op) && sweptShape(op) == shape.drop_back();
    if ((sweptShape(op) != shape && !perRow) || ((domain.byRows || byTiles) && interleaves(op)))
      return std::nullopt;
    for (Value operand : op->getOperands()) {
      Value source = sourceOf(operand);
      if (!source || !members.contains(source.getDefiningOp()))
        continue;
      if (isa<StripSumOp, ConcatOp, QuantizeOp>(source.getDefiningOp()) ||
          !(isElementwise(op) || sweepsOperands(op)) || !readsInPlace(operand, shape.size() - 1))
        return std::nullopt;
    }
  }
  return domain;
}

FusionAnalysis::FusionAnalysis(Block &body)
    : body(body), domain(*commonDomain(computingOps(body))) {
  for (Operation &op : body.without_terminator()) {
    int64_t stage = 0;
    for (Value operand : op.getOperands())
      stage = std::max(stage, stageOf(operand));
    if (isComputing(&op) && sweptShape(&op) == ArrayRef(domain.shape))
      stageCount = std::max(stageCount, stage + 1);
    for (Value result : op.getResults())
      stages[result] = isRowReduction(&op) ? stage + 1 : stage;
  }
}

bool FusionAnalysis::spansDomain(Value value) const {
  return shapeOf(value) == ArrayRef(domain.shape) &&
         !isa_and_present<StripSumOp, QuantizeOp>(value.getDefiningOp());
}

bool FusionAnalysis::mayOverwrite(unsigned input, unsigned result) const {
  Value read = body.getArgument(input), stored = getResults()[result];
  // A tile that passes the edge reads the last row or column again.
  if (read.getType() != stored.getType() || domain.tiledMatrices != 0)
    return false;
  bool perRow = !spansDomain(stored);
  if (isa<StripSumOp, ConcatOp>(stored.getDefiningOp()) ||
      (!perRow && stageOf(stored) != stageCount - 1))
    return false;
  // One worker stores a row's value while others may still sweep the row, so nothing that follows
  // from such an input may be repeated along it.
  llvm::SetVector<Operation *> users(read.user_begin(), read.user_end());
  for (size_t next = 0; next < users.size(); ++next) {
    Operation *user = users[next];
    if (!isElementwise(user) && !reducesDomain(user) && !isa<YieldOp>(user))
      return false;
    if (perRow || isFree(user))
      users.insert_range(user->getUsers());
  }
  return true;
}

LogicalResult verifyFusionBody(Operation *owner, Block &body, TypeRange inputs, TypeRange results) {
  auto yield = dyn_cast<YieldOp>(body.getTerminator());
  if (!yield || !sameTensors(body.getArgumentTypes(), inputs) ||
      !sameTensors(yield.getOperandTypes(), results))
    return owner->emitOpError() << "needs a body that takes its inputs and yields its outputs";
  for (Operation &op : body.without_terminator())
    if (!isFree(&op) && !isComputing(&op))
      return op.emitOpError() << "cannot be part of a fusion";
  for (Value result : yield.getValues())
    if (!isComputing(result.getDefiningOp()))
      return owner->emitOpError() << "yields a value that it does not compute";
  std::optional<Domain> domain = commonDomain(computingOps(body));
  if (!domain)
    return owner->emitOpError() << "holds ops that cannot run in one sweep";
  if (auto limit = owner->getAttrOfType<IntegerAttr>("limit");
      limit && !canBeLimited(*domain, inputs, limit.getInt()))
    return owner->emitOpError() << "has a limit, so it needs an i32 count as its last input, and a "
                                << "domain of that many equal runs";
  return success();
}

} // namespace lfc::graph
