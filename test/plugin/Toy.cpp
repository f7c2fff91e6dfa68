#include "dialects/graph/DecodeState.h"
#include "dialects/graph/ReverseSweep.h"

#include "mlir/Tools/Plugins/DialectPlugin.h"

#include "test/plugin/ToyDialect.h.inc"
#define GET_OP_CLASSES
#include "test/plugin/ToyOps.h.inc"

#include "test/plugin/ToyDialect.cpp.inc"
#define GET_OP_CLASSES
#include "test/plugin/ToyOps.cpp.inc"

using namespace mlir;
using namespace lfc::graph;

namespace toy {

void ToyDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "test/plugin/ToyOps.cpp.inc"
      >();
}

void SoftsignOp::differentiate(ReverseSweep &sweep) {
  sweep.add(getInput(), [&] {
    Tensor rest = 1 - sweep.builder(getResult()).apply<math::AbsFOp>();
    return sweep.gradientOf(getResult()) * (rest * rest);
  });
}

SmallVector<Value> SoftsignOp::expand(GraphBuilder &b, const DeviceMesh & /*mesh*/) {
  Tensor x = b(getInput());
  return {x / (x.apply<math::AbsFOp>() + 1)};
}

void RunningSumOp::differentiate(ReverseSweep &sweep) {
  GraphBuilder &b = sweep.builder;
  sweep.add(getInput(), [&] {
    return b(RunningSumOp::create(b, sweep.gradientOf(getResult()), !getReversed()));
  });
}

/// A rank has whole sequences.
void RunningSumOp::populateShardingRule(ShardingRule &rule) {
  ArrayRef<int64_t> shape = shapeOf(getInput());
  rule.operands =
      rule.results = {TensorMapping{{rule.factor(shape[0]), {}, rule.factor(shape[2])}}};
}

Cost RunningSumOp::getCost() {
  return {2.0 * getType().getNumElements() * getType().getDimSize(1)};
}

DecodeKind RunningSumOp::getDecodeKind() { return DecodeKind::Recurrent; }

/// The state is each sequence's sum so far.
SmallVector<Value> RunningSumOp::decode(DecodeState &state) {
  Tensor x = state.onlyReal(state.bySequence(getInput()));
  Tensor earlier = state.recall({state.sequences, x.shape()[2]});
  state.keep(earlier + x.widened().reduce(ReduceKind::Sum, 1));
  Tensor within = x.apply<RunningSumOp>().widened();
  return {state.byToken((within + earlier.broadcast(x.shape(), {0, 2})).to(x.element()))};
}

/// A triangle of ones, times each sequence.
SmallVector<Value> RunningSumOp::expand(GraphBuilder &b, const DeviceMesh & /*mesh*/) {
  Tensor x = b(getInput());
  Shape square = {x.shape()[0], x.shape()[1], x.shape()[1]};
  Tensor token = b.iota(square, 1), source = b.iota(square, 2);
  Tensor triangle = onesWhere(less(source, token + 1)).to(x.element());
  return {BatchMatmulOp::create(b, getType(), triangle, x, nullptr, getReversed(), false, nullptr,
                                nullptr)};
}

} // namespace toy

extern "C" DialectPluginLibraryInfo mlirGetDialectPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "toy", "1",
          [](DialectRegistry *registry) { registry->insert<toy::ToyDialect>(); }};
}
