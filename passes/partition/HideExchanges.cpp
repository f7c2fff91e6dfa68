#include "dialects/graph/Fusion.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_HIDEEXCHANGES
#include "passes/Passes.h.inc"

namespace {

using Ops = DenseSet<Operation *>;

bool isMatmul(Operation *op) { return isa<MatmulOp, GroupedMatmulOp>(op); }

/// Nothing moves out of its block of the model, which keeps values' lives short.
bool endsSearch(Operation *op) {
  return !op || isa<BoundaryOp>(op) || op->hasTrait<OpTrait::IsTerminator>();
}

bool reads(Operation *op, const Ops &sources) {
  return llvm::any_of(op->getOperands(),
                      [&](Value operand) { return sources.contains(operand.getDefiningOp()); });
}

bool feeds(Operation *op, const Ops &users) {
  return llvm::any_of(op->getUsers(), [&](Operation *user) { return users.contains(user); });
}

/// Brings the next matmul that does not need `exchange` forward, if the exchange would otherwise
/// be waited for first. Returns that matmul, or null.
Operation *advanceMatmul(Operation *exchange) {
  Ops dependents = {exchange};
  bool isWaitedFor = false;
  Operation *gemm = exchange->getNextNode();
  for (; !endsSearch(gemm); gemm = gemm->getNextNode()) {
    if (reads(gemm, dependents)) {
      dependents.insert(gemm);
      isWaitedFor |= isLibraryCall(gemm);
    } else if (isMatmul(gemm)) {
      break;
    }
  }
  if (endsSearch(gemm))
    return nullptr;
  if (!isWaitedFor)
    return gemm;
  SmallVector<Operation *> moved = {gemm};
  Ops needed = {gemm};
  for (Operation *op = gemm->getPrevNode(); op != exchange; op = op->getPrevNode())
    if (feeds(op, needed) && needed.insert(op).second)
      moved.push_back(op);
  for (Operation *op : moved)
    op->moveAfter(exchange);
  return gemm;
}

/// Puts the last matmul off that `exchange` does not need and that hides no other.
Operation *deferMatmul(Operation *exchange, const Ops &taken) {
  Ops needed = {exchange};
  Operation *gemm = exchange->getPrevNode();
  for (; !endsSearch(gemm); gemm = gemm->getPrevNode()) {
    if (taken.contains(gemm) || isa<ExchangeOp>(gemm) || feeds(gemm, needed))
      needed.insert(gemm);
    else if (isMatmul(gemm))
      break;
  }
  if (endsSearch(gemm))
    return nullptr;
  SmallVector<Operation *> moved = {gemm};
  Ops dependents = {gemm};
  for (Operation *op = gemm->getNextNode(); op != exchange; op = op->getNextNode())
    if (reads(op, dependents) && dependents.insert(op).second)
      moved.push_back(op);
  for (Operation *op : llvm::reverse(moved))
    op->moveAfter(exchange);
  return gemm;
}

struct HideExchanges : impl::HideExchangesBase<HideExchanges> {
  void runOnOperation() override {
    Ops taken;
    for (ExchangeOp exchange : llvm::to_vector(getOperation().getOps<ExchangeOp>())) {
      if (isa<ExchangeOp>(exchange->getNextNode())) // what hides that one hides both
        continue;
      Operation *gemm = advanceMatmul(exchange);
      taken.insert(gemm ? gemm : deferMatmul(exchange, taken));
    }
  }
};

} // namespace
} // namespace lfc::passes
