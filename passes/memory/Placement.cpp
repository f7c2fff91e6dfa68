#include "passes/memory/Placement.h"

#include "dialects/dist/Dist.h"
#include "dialects/graph/Fusion.h"
#include "passes/BlockUtils.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

Layout Layout::dense(ArrayRef<int64_t> shape, int64_t offset) {
  return {Shape(shape), Shape(computeStrides(shape)), offset};
}

int64_t Layout::end() const {
  int64_t last = offset;
  for (auto [size, stride] : llvm::zip_equal(shape, strides))
    last += (size - 1) * stride;
  return last + 1;
}

Layout Layout::slice(int64_t dimension, int64_t start, int64_t size) const {
  Layout part = *this;
  part.shape[dimension] = size;
  part.offset += start * strides[dimension];
  // Reshaping gives dimensions of size 1 their usual strides, so equal layouts compare equal.
  return part.reshape(part.shape).value_or(part);
}

std::optional<Layout> Layout::reshape(ArrayRef<int64_t> newShape) const {
  // Runs of evenly spaced elements, as (count, stride), innermost first.
  SmallVector<std::pair<int64_t, int64_t>> runs = {{1, 1}};
  for (auto [size, stride] : llvm::reverse(llvm::zip_equal(shape, strides))) {
    if (size == 1 || stride == runs.back().first * runs.back().second)
      runs.back().first *= size;
    else
      runs.emplace_back(size, stride);
  }
  Layout result{Shape(newShape), Shape(newShape.size()), offset};
  auto *run = runs.begin();
  for (auto [size, stride] : llvm::reverse(llvm::zip_equal(result.shape, result.strides))) {
    if (run->first == 1 && size > 1)
      ++run;
    if (run->first % size != 0)
      return std::nullopt;
    stride = run->second;
    *run = {run->first / size, stride * size};
  }
  if (!result.strides.empty() && result.strides.back() != 1)
    return std::nullopt;
  return result;
}

std::optional<Layout> layoutOfView(Value value) {
  Operation *op = value.getDefiningOp();
  if (!isView(op))
    return Layout::dense(shapeOf(value));
  std::optional<Layout> whole = layoutOfView(op->getOperand(0));
  if (auto split = dyn_cast<SplitOp>(op); whole && split)
    return whole->slice(split.getDimension(), 0, shapeOf(value)[split.getDimension()]);
  return whole ? whole->reshape(shapeOf(value)) : std::nullopt;
}

namespace {

bool runs(Operation *op) { return isa<FusionOp>(op) || isLibraryCall(op); }

LogicalResult needsCopy(Operation *op) {
  return op->emitOpError() << "cannot use memory as it lies; this takes a graph.copy";
}

} // namespace

FailureOr<Placement> Placement::of(func::FuncOp task, const SymbolTable &symbols) {
  if (task.getNumArguments() + task.getNumResults() != 0)
    return task.emitOpError() << "is no task: it takes or returns values";
  Placement placement;
  Block &block = task.front();
  if (failed(placement.placeResults(block, symbols)) || failed(placement.placeViews(block)) ||
      failed(placement.checkStateOrder(block)))
    return failure();
  for (Block *each : blocksOf(task))
    placement.reuseDyingInputs(*each);
  return placement;
}

Place Placement::placeOf(Value value) const {
  Place place = places.at(value);
  if (Value earlier = reused.lookup(dyn_cast<Value>(place.memory)))
    place.memory = earlier;
  return place;
}

LogicalResult Placement::send(OpOperand &operand, const Place &place) {
  Value value = operand.get();
  while (auto reshape = value.getDefiningOp<ReshapeOp>())
    value = reshape.getInput();
  std::optional<Layout> layout = place.layout.reshape(shapeOf(value));
  if (!layout || isView(value.getDefiningOp()) ||
      !places.try_emplace(value, Place{place.memory, *layout}).second)
    return needsCopy(operand.getOwner());
  return success();
}

LogicalResult Placement::placeResults(Block &block, const SymbolTable &symbols) {
  for (Operation &op : llvm::reverse(block.without_terminator())) {
    if (isView(&op))
      continue;
    if (auto write = dyn_cast<WriteOp>(op)) {
      Layout layout = Layout::dense(shapeOf(write.getValue()), write.getOffset());
      if (failed(send(write.getValueMutable(), {symbols.lookup(write.getState()), layout})))
        return failure();
      continue;
    }
    if (isa<ReadOp, InputOp, TableOp>(op)) {
      auto read = dyn_cast<ReadOp>(op);
      Place own{read ? symbols.lookup(read.getState()) : &op,
                Layout::dense(shapeOf(op.getResult(0)), read ? read.getOffset() : 0)};
      if (places.try_emplace(op.getResult(0), own).first->second != own)
        return needsCopy(&op);
      continue;
    }
    if (!runs(&op) && !isa<ConcatOp>(op))
      return op.emitOpError() << "has no lowering to memory; the passes up to fuse remove it";

    for (Value result : op.getResults()) {
      Place place =
          places.try_emplace(result, Place{result, Layout::dense(shapeOf(result))}).first->second;
      if (OpOperand *init = initOf(result); init && failed(send(*init, place)))
        return failure();
    }
    if (auto repeat = dyn_cast<dist::RepeatOp>(op)) {
      Block &body = repeat.getBody().front();
      for (auto [next, total] :
           llvm::zip_equal(body.getTerminator()->getOpOperands(), repeat.getTotals()))
        if (failed(send(next, Place(places.at(total)))))
          return failure();
      if (failed(placeResults(body, symbols)))
        return failure();
    }
    if (auto concat = dyn_cast<ConcatOp>(op)) {
      Place place = places.at(concat);
      int64_t dimension = concat.getDimension(), start = 0;
      for (OpOperand &part : concat->getOpOperands()) {
        int64_t size = shapeOf(part.get())[dimension];
        if (failed(send(part, {place.memory, place.layout.slice(dimension, start, size)})))
          return failure();
        start += size;
      }
    }
  }
  return success();
}

LogicalResult Placement::placeViews(Block &block) {
  for (Operation &op : block) {
    if (auto repeat = dyn_cast<dist::RepeatOp>(op)) {
      Block &body = repeat.getBody().front();
      for (auto [operand, argument] : llvm::zip_first(op.getOperands(), body.getArguments()))
        places[argument] = Place(places.at(operand));
      Value round = body.getArguments().back();
      places[round] = {round, Layout::dense({})};
      if (failed(placeViews(body)))
        return failure();
    }
    if (!isView(&op))
      continue;
    Place whole = places.at(op.getOperand(0));
    for (OpResult result : op.getResults()) {
      std::optional<Layout> layout;
      if (auto split = dyn_cast<SplitOp>(op))
        layout = whole.layout.slice(split.getDimension(), split.getStart(result.getResultNumber()),
                                    shapeOf(result)[split.getDimension()]);
      else
        layout = whole.layout.reshape(shapeOf(result));
      if (!layout)
        return needsCopy(&op);
      places[result] = {whole.memory, *layout};
    }
  }
  return success();
}

/// A write reaches its state when its value is computed, which must be after the old value's last
/// use, or be that use.
LogicalResult Placement::checkStateOrder(Block &block) const {
  DenseMap<Operation *, SmallVector<std::pair<int64_t, int64_t>>> written;
  for (Operation &op : block) {
    if (!runs(&op))
      continue;
    auto fusion = dyn_cast<FusionOp>(op);
    for (OpOperand &operand : op.getOpOperands()) {
      Value old = operand.get();
      if (!sourceOf(old).getDefiningOp<ReadOp>())
        continue;
      const Place &place = places.at(old);
      auto overlaps = [&](std::pair<int64_t, int64_t> range) {
        return range.first < place.layout.end() && place.layout.offset < range.second;
      };
      bool lost = llvm::any_of(written[cast<Operation *>(place.memory)], overlaps);
      for (OpResult result : op.getResults()) {
        const Place &own = places.at(result);
        if (own.memory != place.memory || !overlaps({own.layout.offset, own.layout.end()}))
          continue;
        lost |= own != place ||
                (fusion ? !FusionAnalysis(fusion.getBody().front())
                               .mayOverwrite(operand.getOperandNumber(), result.getResultNumber())
                        : initOf(result) != &operand);
      }
      if (lost)
        return op.emitOpError() << "reads a state that a write has already reached";
    }
    for (Value result : op.getResults())
      if (const Place &place = places.at(result); isa<Operation *>(place.memory))
        written[cast<Operation *>(place.memory)].emplace_back(place.layout.offset,
                                                              place.layout.end());
  }
  return success();
}

void Placement::reuseDyingInputs(Block &block) {
  auto allocationOf = [&](Value value) { return dyn_cast<Value>(places.at(value).memory); };
  DenseMap<Value, Operation *> lastUser;
  for (Operation &op : block)
    if (runs(&op))
      for (Value value : llvm::concat<Value>(op.getOperands(), op.getResults()))
        lastUser[allocationOf(value)] = &op;

  for (auto fusion : block.getOps<FusionOp>()) {
    FusionAnalysis analysis(fusion.getBody().front());
    SmallVector<Value> touched = llvm::map_to_vector(
        llvm::concat<Value>(fusion->getOperands(), fusion->getResults()), allocationOf);
    for (OpResult result : fusion->getResults()) {
      if (allocationOf(result) != result)
        continue;
      for (auto [number, input] : llvm::enumerate(fusion.getInputs())) {
        Value allocation = allocationOf(input);
        if (allocation && allocation.getParentBlock() == &block && lastUser[allocation] == fusion &&
            llvm::count(touched, allocation) == 1 &&
            typeOf(allocation).getNumElements() == typeOf(result).getNumElements() &&
            places.at(input).layout == places.at(result).layout &&
            analysis.mayOverwrite(number, result.getResultNumber())) {
          reused[result] = cast<Value>(placeOf(input).memory);
          touched.push_back(allocation);
          break;
        }
      }
    }
  }
}

} // namespace lfc::passes
