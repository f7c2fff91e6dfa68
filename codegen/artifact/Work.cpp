#include "codegen/artifact/Work.h"

#include "dialects/graph/Fusion.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::codegen {
namespace {

/// A fusion may take only some parts of an input, or some of its rows.
int64_t elementsRead(Value value) {
  int64_t all = typeOf(value).getNumElements(), read = 0;
  for (OpOperand &use : value.getUses()) {
    Operation *user = use.getOwner();
    if (isView(user))
      read += llvm::sum_of(llvm::map_range(user->getResults(), elementsRead));
    else if (isa<EmbeddingOp, SliceOp>(user) && use.getOperandNumber() == 0)
      read += typeOf(user->getResult(0)).getNumElements();
    else
      return all;
  }
  return std::min(read, all);
}

int64_t bytesIn(Value value) {
  return typeOf(value).getNumElements() * elementBytes(typeOf(value));
}

int64_t bytesOfFusion(exec::KernelOp kernel) {
  Block &body = kernel.getBody().front();
  int64_t bytes = llvm::sum_of(llvm::map_range(body.getTerminator()->getOperands(), bytesIn));
  for (Value input : body.getArguments())
    bytes += elementsRead(input) * elementBytes(typeOf(input));
  return bytes;
}

} // namespace

double flopsOf(Operation *command) {
  return isa<exec::RepeatOp>(command->getParentOp()) ? 0 : costOf(command).flops;
}

bool servesModel(Operation *command) {
  auto gemm = dyn_cast<exec::GemmOp>(command);
  return phaseOf(command) != Phase::Recompute && !(gemm && typeOf(gemm.getC()).getRank() == 3);
}

double filledShareOf(func::FuncOp task) {
  for (auto gemm : task.getOps<exec::GroupedGemmOp>())
    if (std::optional<int64_t> rows = gemm.getMeanRows())
      return static_cast<double>(*rows) / shapeOf(gemm.getA())[0];
  return 1;
}

uint64_t bytesMovedBy(Operation *command, const SymbolTable &symbols, double filledShare) {
  if (isa<exec::RepeatOp>(command->getParentOp()))
    return 0;
  return TypeSwitch<Operation *, uint64_t>(command)
      .Case([&](exec::LaunchOp op) {
        auto kernel = symbols.lookup<exec::KernelOp>(op.getKernelAttr().getAttr());
        return std::llround(bytesOfFusion(kernel) *
                            (kernel.getLimit() && !extentOf(op) ? filledShare : 1));
      })
      .Case([](exec::ScatterAddOp op) {
        return bytesIn(op.getRows()) + 2 * sizeof(float) * typeOf(op.getRows()).getNumElements();
      })
      .Case([](exec::ScatterOp op) { return 2 * bytesIn(op.getRows()); })
      .Case([](exec::DispatchOp op) {
        return llvm::sum_of(llvm::map_range(op.getOperands(), bytesIn));
      })
      .Default(uint64_t{0});
}

} // namespace lfc::codegen
