#include "codegen/cpu/CpuBackend.h"
#include "codegen/fusion/Sweeps.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <numeric>

using namespace mlir;

namespace lfc::codegen {
namespace {

/// A work item of an elementwise kernel: whole cache lines, and enough to be worth a hand-over.
constexpr int64_t itemElements = 2048;

/// With a flat argument for each of the command's operands.
func::FuncOp beginKernel(ImplicitLocOpBuilder &b, ModuleOp module, StringRef name, Operation *op) {
  auto views = llvm::map_range(op->getOperandTypes(), llvm::CastTo<MemRefType>);
  return beginCpuKernel(b, module, name, llvm::map_to_vector(views, flatTypeOf));
}

Value enterLoop(ImplicitLocOpBuilder &b, const IndexMath &index, Value begin, Value end) {
  auto loop = scf::ForOp::create(b, begin, end, index.constant(1));
  b.setInsertionPointToStart(loop.getBody());
  return loop.getInductionVar();
}

} // namespace

func::FuncOp beginCpuKernel(ImplicitLocOpBuilder &b, ModuleOp module, StringRef name,
                            ArrayRef<MemRefType> memrefs) {
  SmallVector<Type> types(memrefs);
  types.append(2, b.getI64Type());
  b.setInsertionPointToEnd(module.getBody());
  auto function = func::FuncOp::create(b, name, b.getFunctionType(types, {}));
  for (unsigned argument = 0; argument < memrefs.size(); ++argument)
    function.setArgAttr(argument, "llvm.noalias", b.getUnitAttr());
  b.setInsertionPointToStart(function.addEntryBlock());
  b.setInsertionPoint(func::ReturnOp::create(b));
  return function;
}

CpuKernel emitCpuFusion(ModuleOp module, exec::KernelOp kernel, const HostDescription &host) {
  KernelPlan plan(kernel);
  ImplicitLocOpBuilder b(kernel.getLoc(), kernel.getContext());
  func::FuncOp function = beginCpuKernel(b, module, kernel.getSymName(), plan.argumentTypes());
  int64_t width = plan.vectorWidth(host.vectorBytes / 4, false);
  ElementEmitter e(b, plan, function.getArguments().drop_back(2), {.width = width});
  Value begin = function.getArguments().take_back(2)[0], end = function.getArguments().back();
  // The threads' shares of all work items become the same shares of those that are needed.
  auto shareOut = [&](int64_t items, int64_t elements) {
    if (!plan.skipsItems())
      return;
    Value needed = neededRuns(e, elements);
    for (Value *bound : {&begin, &end})
      *bound = e.index.divide(arith::MulIOp::create(b, *bound, needed), items);
  };

  if (plan.getDomain().byRows) {
    shareOut(plan.strips(), plan.columns());
    emitStrips(e, {.member = e.index.constant(0)},
               [&](function_ref<void(Value)> emitStrip) { e.loop(begin, end, emitStrip); });
    return {function, plan.strips()};
  }
  int64_t vectors = plan.rows() * plan.columns() / width, itemVectors = itemElements / width;
  int64_t items = llvm::divideCeilSigned(vectors, itemVectors);
  shareOut(items, itemElements);
  e.loop(e.index.multiply(begin, itemVectors),
         arith::MinUIOp::create(b, e.index.multiply(end, itemVectors), neededRuns(e, width)),
         [&](Value number) { emitElements(e, number); });
  return {function, items};
}

/// A work item is a band of columns, so each element is summed by one thread, in the tokens' order.
CpuKernel emitCpuScatterAdd(ModuleOp module, StringRef name, exec::ScatterAddOp op,
                            const HostDescription &host) {
  MemRefType rowsType = op.getRows().getType();
  int64_t columns = rowsType.getDimSize(1), width = std::gcd(columns, host.vectorBytes / 4);
  ImplicitLocOpBuilder b(op.getLoc(), op.getContext());
  func::FuncOp function = beginKernel(b, module, name, op);
  Value rows = function.getArgument(0), ids = function.getArgument(1);
  Value table = function.getArgument(2);
  IndexMath index(b, b.getI64Type());

  Value token = enterLoop(b, index, index.constant(0), index.constant(rowsType.getDimSize(0)));
  Value id = index.from(memref::LoadOp::create(b, ids, index.address(token)));
  Value counts = arith::CmpIOp::create(b, arith::CmpIPredicate::ne, id,
                                       index.constant(op.getSkippedId().value_or(-1)));
  b.setInsertionPointToStart(scf::IfOp::create(b, counts, false).thenBlock());
  Value column =
      index.multiply(enterLoop(b, index, function.getArgument(3), function.getArgument(4)), width);
  auto at = [&](Value row) {
    return index.address(index.add(index.multiply(row, columns), column));
  };
  auto sumType = VectorType::get(width, b.getF32Type());
  Value term = vector::LoadOp::create(b, sumType.clone(rowsType.getElementType()), rows, at(token));
  if (term.getType() != sumType)
    term = arith::ExtFOp::create(b, sumType, term);
  Value sum = arith::AddFOp::create(b, vector::LoadOp::create(b, sumType, table, at(id)), term);
  vector::StoreOp::create(b, sum, table, at(id));
  return {function, columns / width};
}

/// A work item is a row.
CpuKernel emitCpuScatter(ModuleOp module, StringRef name, exec::ScatterOp op) {
  MemRefType rows = op.getRows().getType(), table = op.getTable().getType();
  ImplicitLocOpBuilder b(op.getLoc(), op.getContext());
  func::FuncOp function = beginKernel(b, module, name, op);
  IndexMath index(b, b.getI64Type());
  Value token = enterLoop(b, index, function.getArgument(3), function.getArgument(4));
  Value id = index.from(memref::LoadOp::create(b, function.getArgument(1), index.address(token)));
  b.setInsertionPointToStart(
      scf::IfOp::create(b, index.isBelow(id, table.getDimSize(0)), false).thenBlock());
  Value column = enterLoop(b, index, index.constant(0), index.constant(rows.getDimSize(1)));
  auto at = [&](Value row) {
    return index.address(index.add(index.multiply(row, rows.getDimSize(1)), column));
  };
  Value element = memref::LoadOp::create(b, function.getArgument(0), at(token));
  memref::StoreOp::create(b, element, function.getArgument(2), at(id));
  return {function, rows.getDimSize(0)};
}

/// A counting sort, on one thread: it is a few operations for a row that takes millions.
CpuKernel emitCpuDispatch(ModuleOp module, StringRef name, exec::DispatchOp op) {
  ImplicitLocOpBuilder b(op.getLoc(), op.getContext());
  func::FuncOp function = beginKernel(b, module, name, op);
  Value ids = function.getArgument(0), offsets = function.getArgument(4);
  int64_t pairs = op.getIds().getType().getNumElements();
  int64_t experts = op.getOffsets().getType().getNumElements() - 1;
  IndexMath index(b, b.getI32Type());
  auto forEach = [&](int64_t count, function_ref<void(Value)> body) {
    OpBuilder::InsertionGuard guard(b);
    body(enterLoop(b, index, index.constant(0), index.constant(count)));
  };
  auto load = [&](Value memory, Value at) -> Value {
    return memref::LoadOp::create(b, memory, index.address(at));
  };
  auto store = [&](Value memory, Value at, Value value) {
    memref::StoreOp::create(b, value, memory, index.address(at));
  };
  auto expertOf = [&](Value pair) -> Value {
    return arith::MinUIOp::create(b, load(ids, pair), index.constant(experts - 1));
  };

  // Each expert's offset is first its count, then its end, and moves back to its start as it fills.
  forEach(experts + 1, [&](Value expert) { store(offsets, expert, index.constant(0)); });
  forEach(pairs, [&](Value pair) {
    Value expert = expertOf(pair);
    store(offsets, expert, index.add(load(offsets, expert), 1));
  });
  forEach(experts, [&](Value expert) {
    Value next = index.add(expert, 1);
    store(offsets, next, index.add(load(offsets, expert), load(offsets, next)));
  });
  forEach(pairs, [&](Value fromEnd) {
    Value pair = arith::SubIOp::create(b, index.constant(pairs - 1), fromEnd);
    Value expert = expertOf(pair);
    Value row = arith::SubIOp::create(b, load(offsets, expert), index.constant(1));
    store(offsets, expert, row);
    store(function.getArgument(1), row, pair);
    store(function.getArgument(2), row, index.divide(pair, op.getIds().getType().getDimSize(1)));
    store(function.getArgument(3), pair, row);
  });
  return {function, 1};
}

} // namespace lfc::codegen
