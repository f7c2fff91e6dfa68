#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/optimizer/Storage.h"

#include <numeric>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDADAMW
#include "passes/Passes.h.inc"

namespace {

constexpr StringLiteral meansName = "exp_avg", squaresName = "exp_avg_sq";

void declareMoments(GraphBuilder &b, GroupOp group) {
  NamedAttrList names;
  for (StringRef name : {meansName, squaresName})
    names.set(name, FlatSymbolRefAttr::get(b.declareState(
                        group->getParentOfType<ModuleOp>(), group.getSymName() + "." + name,
                        group.getShardLength(), b.getF32Type(), MemoryKind::Optimizer)));
  group.setOptimizerAttr(names.getDictionary(b.getContext()));
}

/// Of all ranks' gradients. An element that several ranks store counts once.
Tensor gradientNorm(GraphBuilder &b, ArrayRef<GroupOp> groups, const Storage &storage) {
  b.setName("optimizer.grad_norm");
  SmallVector<Tensor> rowSums;
  for (GroupOp group : groups) {
    int64_t columns = std::gcd(group.getShardLength(), groupRowLength);
    Tensor g = b.read(storage.state(group.getGradientsAttr()), 0,
                      {group.getShardLength() / columns, columns});
    rowSums.push_back((g * g).rowSum() * (1.0 / group.getReplicas()));
  }
  Tensor own = groups.empty() ? b.constant(RankedTensorType::get({}, b.getF32Type()), 0)
                              : concat(rowSums, 0).rowSum();
  return collective(dist::CollectiveKind::AllReduce, own, storage.mesh.everyone())
      .apply<math::SqrtOp>();
}

/// The scalars that every element's update shares.
struct Step {
  Tensor isFinite, clipScale, meanRate, squareRate, squareScale, epsilon, size, decay;
};

Step stepFor(GraphBuilder &b, Tensor norm, Tensor loss) {
  Tensor learningRate = b.scalarInput(InputKind::LearningRate);
  Tensor one = norm.filled(1);
  Tensor ratio = b.scalarInput(InputKind::ClipGradNorm) / (norm + 1e-6);
  return {.isFinite = isStepFinite(norm, loss),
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
  int64_t length = group.getShardLength();
  StateOp means = storage.state(group.getOptimizerAttr().getAs<FlatSymbolRefAttr>(meansName));
  StateOp squares = storage.state(group.getOptimizerAttr().getAs<FlatSymbolRefAttr>(squaresName));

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
  storage.writeCopies(group, weight);
}

struct AddAdamw : impl::AddAdamwBase<AddAdamw> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    GraphBuilder b(&getContext());
    for (auto group : module.getOps<GroupOp>())
      if (!group.getBalancingRate())
        declareMoments(b, group);
    Storage storage(module);
    if (failed(storage.checkGrouped()))
      return signalPassFailure();

    for (int64_t rank = 0; rank < storage.mesh.pipelineRanks(); ++rank) {
      func::FuncOp task = beginTaskIn(b, module, "train", rank, "update");
      SmallVector<GroupOp> groups = storage.groupsOn(rank);
      llvm::erase_if(groups, [](GroupOp group) { return group.getBalancingRate().has_value(); });
      Tensor norm = gradientNorm(b, groups, storage);
      b.write(storage.output(b, OutputKind::GradNorm), 0, norm);
      Step step = stepFor(b, norm, b.read(storage.output(b, OutputKind::LossSum), 0, {}));
      for (GroupOp group : groups)
        update(b, group, storage, step);
      eraseUnused(task.front());
    }
  }
};

} // namespace
} // namespace lfc::passes
