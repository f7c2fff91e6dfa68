#include "codegen/artifact/Work.h"

#include "dialects/graph/Fusion.h"

#include "llvm/ADT/MapVector.h"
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

/// What a command moves of one operand.
double bytesThrough(OpOperand &operand, const SymbolTable &symbols, double filledShare) {
  Value view = operand.get();
  auto bytes = static_cast<double>(bytesIn(view));
  if (auto gemm = dyn_cast<exec::GroupedGemmOp>(operand.getOwner()))
    return shapeOf(view).size() == 2 && gemm.getMeanRows() ? filledShare * bytes : bytes;
  auto launch = dyn_cast<exec::LaunchOp>(operand.getOwner());
  if (!launch)
    return bytes;
  auto kernel = symbols.lookup<exec::KernelOp>(launch.getKernelAttr().getAttr());
  if (unsigned number = operand.getOperandNumber(); number < launch.getInputs().size())
    bytes = static_cast<double>(elementsRead(kernel.getBody().getArgument(number)) *
                                elementBytes(typeOf(view)));
  return kernel.getLimit() && !extentOf(launch) ? filledShare * bytes : bytes;
}

/// Whether the command reads, and whether it writes, through this operand.
std::pair<bool, bool> directionsOf(OpOperand &operand, const exec::Access &access) {
  return TypeSwitch<Operation *, std::pair<bool, bool>>(operand.getOwner())
      .Case([&](exec::LaunchOp op) {
        bool isInput = operand.getOperandNumber() < op.getInputs().size();
        return std::pair(isInput, !isInput);
      })
      .Case<exec::GemmOp, exec::GroupedGemmOp>([&](auto op) {
        bool isResult = &operand == &op.getCMutable();
        return std::pair(!isResult || op.getAccumulate(), isResult);
      })
      .Default(std::pair(!access.writes, access.writes));
}

} // namespace

double flopsOf(Operation *command) {
  return command->getParentOfType<exec::RepeatOp>() ? 0 : costOf(command).flops;
}

bool servesModel(Operation *command) {
  auto gemm = dyn_cast<exec::GemmOp>(command);
  return phaseOf(command) != Phase::Recompute && !(gemm && typeOf(gemm.getC()).getRank() == 3);
}

double filledShareOf(func::FuncOp task) {
  for (Operation &command : task.front())
    for (Operation *part : exec::partsOf(&command))
      if (auto gemm = dyn_cast<exec::GroupedGemmOp>(part); gemm && gemm.getMeanRows())
        return static_cast<double>(*gemm.getMeanRows()) / shapeOf(gemm.getA())[0];
  return 1;
}

uint64_t bytesMovedBy(Operation *command, const SymbolTable &symbols, double filledShare) {
  if (command->getParentOfType<exec::RepeatOp>())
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

uint64_t bytesMovedByReplacement(Operation *command, const SymbolTable &symbols,
                                 double filledShare) {
  if (command->getParentOfType<exec::RepeatOp>())
    return 0;
  auto wrapper = dyn_cast<exec::ReplaceableOp>(command);
  llvm::MapVector<Value, double> read, written;
  for (Operation *part : exec::partsOf(command)) {
    SmallVector<exec::Access> accesses = exec::accessesOf(part);
    for (auto [operand, access] : llvm::zip_equal(part->getOpOperands(), accesses)) {
      Value view = operand.get();
      if (!view.getDefiningOp<exec::ViewOp>()) // a workspace
        continue;
      auto [reads, writes] = directionsOf(operand, access);
      double bytes = bytesThrough(operand, symbols, filledShare);
      bool isOnChip =
          wrapper && llvm::any_of(written, [&](const auto &earlier) {
            return exec::accessTo(earlier.first, true).conflictsWith(exec::accessTo(view, false));
          });
      if (reads && !isOnChip)
        read[view] = std::max(read[view], bytes);
      if (writes)
        written[view] = wrapper && exec::isInternal(wrapper, view) ? 0 : bytes;
    }
  }
  return std::llround(llvm::sum_of(llvm::make_second_range(read)) +
                      llvm::sum_of(llvm::make_second_range(written)));
}

} // namespace lfc::codegen
