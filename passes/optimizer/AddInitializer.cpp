#include "passes/Passes.h"
#include "passes/optimizer/Storage.h"
#include <numbers>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDINITIALIZER
#include "passes/Passes.h.inc"

namespace {

/// sin(x) for |x| <= pi / 2, to f32's precision, by Taylor's series. Unlike a library's sine it
/// vectorises, and is the same on every target.
Tensor smallSine(Tensor x) {
  Tensor square = x * x, series = x.filled(1);
  for (int n = 11; n > 1; n -= 2)
    series = series * square * (-1.0 / (n * (n - 1))) + 1;
  return x * series;
}

/// Box and Muller's transform. Half a turn of the sine has the distribution of a whole one.
Tensor standardNormal(GraphBuilder &b, SegmentAttr segment) {
  ArrayRef<int64_t> shape = segment.getShape();
  Tensor state = b.randomState("init", segment.getName().getValue());
  Tensor radius = ((1 - b.random(state, shape, 0)).apply<math::LogOp>() * -2).apply<math::SqrtOp>();
  return radius * smallSine((b.random(state, shape, 1) + -0.5) * std::numbers::pi);
}

Tensor freshValues(GraphBuilder &b, SegmentAttr segment) {
  ArrayRef<int64_t> shape = segment.getShape();
  Tensor values = b.constant(RankedTensorType::get(shape, b.getF32Type()),
                             segment.getMean().getValueAsDouble());
  if (double deviation = segment.getDeviation().getValueAsDouble(); deviation != 0)
    values = values + standardNormal(b, segment) * deviation;
  if (segment.getZeroRow() < 0)
    return values;
  Tensor row = b.iota(shape, 0);
  return select(equal(row, row.filled(segment.getZeroRow())), values.filled(0), values);
}

struct AddInitializer : impl::AddInitializerBase<AddInitializer> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    Storage storage(module);
    if (failed(storage.checkGrouped()))
      return signalPassFailure();
    GraphBuilder b(&getContext());

    appendToEntry(module, "initialize", b.beginTask(module, "initialize"));
    for (auto parameter : module.getOps<ParameterOp>()) {
      StateOp masters = storage.state(storage.groupOf(parameter).getMastersAttr());
      for (auto segment : parameter.getSegments().getAsRange<SegmentAttr>()) {
        b.setName(segment.getName().getValue());
        b.write(masters, parameter.getOffset() + segment.getOffset(), freshValues(b, segment));
      }
    }

    b.setName("refresh");
    appendToEntry(module, "refresh", b.beginTask(module, "refresh"));
    for (auto group : module.getOps<GroupOp>()) {
      if (!group.getComputeAttr())
        continue;
      StateOp masters = storage.state(group.getMastersAttr());
      b.write(storage.state(group.getComputeAttr()), 0,
              b.read(masters, 0, masters.getType().getShape()).to(b.getBF16Type()));
    }
  }
};

} // namespace
} // namespace lfc::passes
