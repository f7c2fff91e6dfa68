#include "dialects/graph/Graph.h"

#include "mlir/IR/Builders.h"

#define GET_OP_CLASSES
#include "dialects/graph/CompositeOps.cpp.inc"

using namespace mlir;

namespace lfc::graph {

OpOperand *initOf(Value result) {
  auto call = result.getDefiningOp<LibraryCall>();
  if (!call || call.getOverwritten().empty())
    return nullptr;
  return &call.getOverwritten()[cast<OpResult>(result).getResultNumber()];
}

bool isInit(OpOperand &operand) {
  auto call = dyn_cast<LibraryCall>(operand.getOwner());
  return call && llvm::is_contained(llvm::make_pointer_range(call.getOverwritten()), &operand);
}

} // namespace lfc::graph
