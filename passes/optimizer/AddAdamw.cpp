#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/optimizer/ShardUpdate.h"

#include <numeric>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDADAMW
#include "passes/Passes.h.inc"

namespace {

constexpr StringLiteral expAvgName = "exp_avg", expAvgSqName = "exp_avg_sq";

/// Of all ranks' gradients. An element that several ranks store counts once.
Tensor gradientNorm(GraphBuilder &b, ArrayRef<GroupOp> groups, const Storage &storage) {
  b.setName("optimizer.grad_norm");
  SmallVector<Tensor> rowSums;
  for (GroupOp group : groups) {
    int64_t columns = std::gcd(group.getShardLength(), groupRowLength);
    Tensor g = b.read(storage.state(group.getGradientsAttr()), 0,
                      {group.getShardLength() / columns, columns})
                   .widened();
    rowSums.push_back((g * g).rowSum() * (1.0 / group.getReplicas()));
  }
  Tensor own = groups.empty() ? b.constant(RankedTensorType::get({}, b.getF32Type()), 0)
                              : concat(rowSums, 0).rowSum();
  return collective(dist::CollectiveKind::AllReduce, own, storage.mesh.everyone())
      .apply<math::SqrtOp>();
}

/// The scalars that every element's update shares.
struct AdamStep : Step {
  AdamStep(GraphBuilder &b, Tensor norm, Tensor loss)
      : Step(norm, loss), meanRate(1 - b.scalarInput("beta1")),
        squareRate(1 - b.scalarInput("beta2")),
        squareScale(norm.filled(1) / b.scalarInput("bias_correction2")),
        epsilon(b.scalarInput("epsilon")), size(learningRate / b.scalarInput("bias_correction1")) {}

  Tensor meanRate, squareRate, squareScale, epsilon, size;
};

/// Padding needs no mask: its gradient is zero, so it stays zero.
void update(GraphBuilder &b, GroupOp group, const Storage &storage, const AdamStep &step) {
  b.setName("optimizer." + group.getSymName());
  ShardUpdate shard(storage, group, step);
  Tensor g = shard.clippedGradients();
  Tensor oldMean = shard.state(expAvgName), oldSquare = shard.state(expAvgSqName);
  Tensor mean = oldMean + (g - oldMean) * step.meanRate;
  Tensor square = oldSquare + (g * g - oldSquare) * step.squareRate;
  shard.setState(expAvgName, mean);
  shard.setState(expAvgSqName, square);
  Tensor denominator = (square * step.squareScale).apply<math::SqrtOp>() + step.epsilon;
  shard.descend(mean * step.size / denominator);
}

bool hasGradients(GroupOp group) {
  return group.getGradientsAttr() && !group.getBalancingRate() &&
         optimizerOf(group) != Optimizer::Local;
}
bool takesAdamw(GroupOp group) {
  return hasGradients(group) && optimizerOf(group) == Optimizer::AdamW;
}

struct AddAdamw : impl::AddAdamwBase<AddAdamw> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    GraphBuilder b(&getContext());
    for (auto group : module.getOps<GroupOp>())
      if (takesAdamw(group))
        declareOptimizerState(b, group, {expAvgName, expAvgSqName});
    Storage storage(module);
    if (failed(storage.checkGrouped()))
      return signalPassFailure();

    for (int64_t rank = 0; rank < storage.mesh.pipelineRanks(); ++rank) {
      func::FuncOp task = beginTaskIn(b, module, "train", rank, "update");
      SmallVector<GroupOp> groups = llvm::filter_to_vector(storage.groupsOn(rank), hasGradients);
      Tensor norm = gradientNorm(b, groups, storage);
      b.write(storage.output(b, "grad_norm"), 0, norm);
      AdamStep step(b, norm, b.read(storage.output(b, "loss"), 0, {}));
      for (GroupOp group : llvm::make_filter_range(groups, takesAdamw))
        update(b, group, storage, step);
      eraseUnused(task.front());
    }
  }
};

} // namespace
} // namespace lfc::passes
