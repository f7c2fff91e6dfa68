#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/optimizer/Storage.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDADAMW
#include "passes/Passes.h.inc"

namespace {

/// The scalars that every element's update shares.
struct Step {
  Tensor isFinite, clipScale, meanRate, squareRate, squareScale, epsilon, size, decay;
};

Step stepFor(GraphBuilder &b, Tensor norm, Tensor loss) {
  Tensor learningRate = b.scalarInput(InputKind::LearningRate);
  Tensor one = norm.filled(1);
  Tensor ratio = b.scalarInput(InputKind::ClipGradNorm) / (norm + 1e-6);
  return {.isFinite = less(norm + loss.apply<math::AbsFOp>(), norm.filled(INFINITY)),
          .clipScale = select(less(ratio, one), ratio, one),
          .meanRate = one - b.scalarInput(InputKind::Beta1),
          .squareRate = one - b.scalarInput(InputKind::Beta2),
          .squareScale = one / b.scalarInput(InputKind::BiasCorrection2),
          .epsilon = b.scalarInput(InputKind::Epsilon),
          .size = learningRate / b.scalarInput(InputKind::BiasCorrection1),
          .decay = learningRate * b.scalarInput(InputKind::WeightDecay)};
}

/// Padding needs no mask: its gradient is zero, so it stays zero.
void update(GraphBuilder &b, GroupOp group, const Storage &storage, const Step &step) {
  b.setName("optimizer." + group.getSymName());
  StateOp masters = storage.state(group.getMastersAttr());
  int64_t length = masters.getType().getNumElements();
  SmallVector<NamedAttribute> names;
  auto declare = [&](StringRef name) {
    StateOp state =
        b.declareState(group->getParentOfType<ModuleOp>(), group.getSymName() + "." + name, length,
                       b.getF32Type(), MemoryKind::Optimizer);
    names.push_back(b.getNamedAttr(name, FlatSymbolRefAttr::get(state)));
    return state;
  };
  StateOp means = declare("exp_avg"), squares = declare("exp_avg_sq");
  group.setOptimizerAttr(b.getDictionaryAttr(names));

  Tensor g = b.read(storage.state(group.getGradientsAttr()), 0, length) * step.clipScale;
  Tensor oldMean = b.read(means, 0, length), oldSquare = b.read(squares, 0, length);
  Tensor oldWeight = b.read(masters, 0, length);
  Tensor mean = oldMean + (g - oldMean) * step.meanRate;
  Tensor square = oldSquare + (g * g - oldSquare) * step.squareRate;
  Tensor change =
      mean * step.size / ((square * step.squareScale).apply<math::SqrtOp>() + step.epsilon);
  if (group.getDecayed())
    change = change + oldWeight * step.decay;

  Tensor weight = select(step.isFinite, oldWeight - change, oldWeight);
  b.write(masters, 0, weight);
  b.write(means, 0, select(step.isFinite, mean, oldMean));
  b.write(squares, 0, select(step.isFinite, square, oldSquare));
  if (group.getComputeAttr())
    b.write(storage.state(group.getComputeAttr()), 0, weight.to(b.getBF16Type()));
}

struct AddAdamw : impl::AddAdamwBase<AddAdamw> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    Storage storage(module);
    if (failed(storage.checkGrouped()))
      return signalPassFailure();
    GraphBuilder b(&getContext());
    func::FuncOp task = b.beginTask(module, "update");
    auto groups = llvm::to_vector(module.getOps<GroupOp>());

    b.setName("optimizer.grad_norm");
    Tensor total = b.constant(RankedTensorType::get({}, b.getF32Type()), 0);
    for (GroupOp group : groups) {
      StateOp gradients = storage.state(group.getGradientsAttr());
      int64_t rows = gradients.getType().getNumElements() / groupRowLength;
      Tensor g = b.read(gradients, 0, {rows, groupRowLength});
      total = total + (g * g).rowSum().rowSum();
    }
    Tensor norm = total.apply<math::SqrtOp>();
    b.write(storage.output(b, OutputKind::GradNorm), 0, norm);

    Step step = stepFor(b, norm, b.read(storage.output(b, OutputKind::LossSum), 0, {}));
    for (GroupOp group : groups)
      update(b, group, storage, step);
    eraseUnused(task.front());
    appendToEntry(module, "train", task);
  }
};

} // namespace
} // namespace lfc::passes
