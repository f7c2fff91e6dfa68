#include "models/ModelBuilder.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {

ModelBuilder::ModelBuilder(ModuleOp module, BatchShape batch, Mode mode)
    : graph::GraphBuilder(module.getContext()), symbols(module), batch(batch), mode(mode) {
  task = beginTask(module, isTraining() ? "train" : "evaluate");
}

Tensor ModelBuilder::tokenInput(InputKind kind) {
  auto type = RankedTensorType::get({batch.rows, batch.length}, getI32Type());
  return {*this, InputOp::create(*this, type, kind, nullptr, nullptr,
                                 getStrArrayAttr({"batch", "sequence"}))};
}

Tensor ModelBuilder::weight(const Twine &name, ArrayRef<Axis> axes, const Fresh &fresh) {
  StringAttr symbol = getStringAttr(name);
  auto shape = llvm::map_to_vector(axes, [](Axis axis) { return axis.size; });
  auto type = RankedTensorType::get(shape, getF32Type());
  if (!symbols.lookup(symbol)) {
    auto names = llvm::map_to_vector(axes, [](Axis axis) { return axis.name; });
    auto segment = SegmentAttr::get(getContext(), symbol, getDenseI64ArrayAttr(shape), 0,
                                    getF32FloatAttr(fresh.mean), getF32FloatAttr(fresh.deviation),
                                    fresh.zeroRow.value_or(-1), nullptr, nullptr);
    OpBuilder plain(task);
    symbols.insert(ParameterOp::create(plain, getLoc(), symbol.getValue(), type,
                                       getStrArrayAttr(names), getArrayAttr(segment), nullptr, 0,
                                       nullptr));
  }
  return {*this, WeightOp::create(*this, type, symbol)};
}

Tensor ModelBuilder::tiedWeight(Tensor original, StringRef alias) {
  auto use = original.getDefiningOp<WeightOp>();
  auto parameter = symbols.lookup<ParameterOp>(use.getParameter());
  auto own = cast<SegmentAttr>(parameter.getSegments()[0]);
  parameter.setSegmentsAttr(getArrayAttr(
      SegmentAttr::get(getContext(), own.getName(), own.getShape(), own.getOffset(), own.getMean(),
                       own.getDeviation(), own.getZeroRow(), getStrArrayAttr(alias), nullptr)));
  return {*this, WeightOp::create(*this, use.getType(), use.getParameterAttr())};
}

} // namespace lfc::models
