#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_VERIFYRULES
#include "passes/Passes.h.inc"

namespace {

template <typename... Interfaces>
bool implementsAll(Operation *op) {
  return ((isa<Interfaces>(op) || succeeded(reportMissing<Interfaces>(op))) && ...);
}

bool hasRules(Operation &op) {
  // A task's ends are the passes' own business.
  if (isa<WeightOp, AccumulateOp, ReportOp, MinimizeOp, func::ReturnOp>(op))
    return true;
  bool hasLowering =
      isa_and_present<GraphDialect, arith::ArithDialect, math::MathDialect>(op.getDialect());
  return implementsAll<DerivativeOpInterface, ShardingRuleOpInterface, PrecisionOpInterface,
                       RecomputeOpInterface, CostOpInterface, DecodeOpInterface>(&op) &&
         (hasLowering || implementsAll<ExpansionOpInterface>(&op));
}

struct VerifyRules : impl::VerifyRulesBase<VerifyRules> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    if (!llvm::all_of(getOperation().getOps(), hasRules))
      signalPassFailure();
  }
};

} // namespace
} // namespace lfc::passes
