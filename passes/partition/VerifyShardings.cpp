#include "dialects/dist/Assignment.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_VERIFYSHARDINGS
#include "passes/Passes.h.inc"

namespace {

class Verifier {
public:
  explicit Verifier(ModuleOp module) : mesh(module), symbols(module) {}

  LogicalResult verify(Operation *op) {
    for (Value result : op->getResults())
      if (failed(verifyAxes(op, result)))
        return failure();
    return TypeSwitch<Operation *, LogicalResult>(op)
        .Case<ReshardOp, func::ReturnOp>([](auto) { return success(); })
        .Case([&](WeightOp weight) { return gives(op, weight, ofParameter(weight, false)); })
        .Case([&](AccumulateOp sum) { return takes(op, sum.getValue(), ofParameter(sum, true)); })
        .Case([&](ReportOp report) {
          return takes(op, report.getValue(),
                       {Sharding::replicated(shapeOf(op->getOperand(0)).size()).dimensions,
                        mesh.stageAxes()});
        })
        .Case([&](KeepOp keep) {
          return verifyStep(op, mesh.axesOf(keep.getAxes()), false, std::nullopt,
                            keep.getDimension());
        })
        .Case([&](UnreduceOp unreduce) {
          Sharding sharding = mesh.shardingOf(unreduce.getInput());
          sharding.unreduced.append(mesh.axesOf(unreduce.getAxes()));
          llvm::sort(sharding.unreduced);
          return gives(op, unreduce, sharding);
        })
        .Case([&](CollectiveOp collective) { return verifyCollective(collective); })
        .Default([&](Operation *) { return verifyByRule(op); });
  }

private:
  template <typename Op>
  Sharding ofParameter(Op user, bool isGradient) const {
    auto parameter = symbols.lookup<ParameterOp>(user.getParameterAttr().getAttr());
    Sharding sharding = mesh.shardingFor(parameter.getAxes());
    if (isGradient)
      sharding.unreduced = mesh.axesOf(parameter.getSummedAttr());
    return sharding;
  }

  LogicalResult verifyAxes(Operation *op, Value result) const {
    Sharding sharding = mesh.shardingOf(result);
    if (!without(unionOf(sharding.cutting(), sharding.unreduced), mesh.stageAxes()).empty())
      return op->emitOpError()
             << "is sharded over an axis that is the pipeline's, or not the mesh's";
    for (auto [size, axes] : llvm::zip_equal(shapeOf(result), sharding.dimensions))
      if (size % mesh.sizeOf(axes) != 0)
        return op->emitOpError() << "cuts " << size << " elements into " << mesh.sizeOf(axes);
    return success();
  }

  /// `real` is what the ranks hold, and `believed` what they are taken to.
  LogicalResult compare(Operation *op, const Sharding &real, const Sharding &believed) const {
    if (Axes lost = without(real.unreduced, believed.unreduced); !lost.empty())
      return op->emitOpError() << "loses a sum: a value that is unfinished over "
                               << mesh.namesOf(lost) << " is taken as finished";
    if (Axes doubled = without(believed.unreduced, real.unreduced); !doubled.empty())
      return op->emitOpError() << "doubles a sum: a value that the ranks along "
                               << mesh.namesOf(doubled) << " have copies of is taken as a term";
    if (real != believed)
      return op->emitOpError() << "takes a value that is cut otherwise for "
                               << mesh.attributeOf(believed);
    return success();
  }

  LogicalResult takes(Operation *op, Value operand, const Sharding &needed) const {
    return compare(op, mesh.shardingOf(operand), needed);
  }
  LogicalResult gives(Operation *op, Value result, const Sharding &real) const {
    return compare(op, real, mesh.shardingOf(result));
  }

  LogicalResult verifyStep(Operation *op, const Axes &axes, bool finishes,
                           std::optional<size_t> joined, std::optional<size_t> dealt) const {
    Sharding sharding = mesh.shardingOf(op->getOperand(0));
    if (std::max(joined, dealt) >= sharding.dimensions.size())
      return op->emitOpError() << "works along a dimension that its input lacks";
    if (finishes) {
      if (failed(takes(op, op->getOperand(0),
                       {sharding.dimensions, unionOf(sharding.unreduced, axes)})))
        return failure();
      sharding.unreduced = without(sharding.unreduced, axes);
    }
    if (joined) {
      Axes &own = sharding.dimensions[*joined];
      if (ArrayRef(own).take_back(axes.size()) != ArrayRef(axes))
        return op->emitOpError() << "joins parts over " << mesh.namesOf(axes)
                                 << ", but that dimension is cut by " << mesh.namesOf(own);
      own.pop_back_n(axes.size());
    }
    if (dealt)
      sharding.dimensions[*dealt].append(axes);
    return gives(op, op->getResult(0), sharding);
  }

  LogicalResult verifyCollective(CollectiveOp op) const {
    CollectiveKind kind = op.getKind();
    Axes axes = mesh.axesOf(op.getChannel().getAxes());
    bool reorders = kind != CollectiveKind::AllReduce && without(mesh.ring(), axes) != mesh.ring();
    if (kind == CollectiveKind::Permute || reorders || !without(axes, mesh.stageAxes()).empty())
      return op.emitOpError() << "moves parts in a way that no sharding describes";
    auto optional = [](bool has, size_t dimension) {
      return has ? std::optional(dimension) : std::nullopt;
    };
    return verifyStep(op, axes, sums(kind), optional(joins(kind), op.getJoined()),
                      optional(deals(kind), op.getDealt()));
  }

  LogicalResult verifyByRule(Operation *op) const {
    auto shardable = dyn_cast<ShardingRuleOpInterface>(op);
    if (!shardable)
      return reportMissing<ShardingRuleOpInterface>(op);
    ShardingRule rule(shardable, mesh);
    Assignment assignment(rule, mesh);
    if (rule.isLinear) {
      Value first = op->getNumOperands() > 0 ? op->getOperand(rule.operands[0].isCoefficient)
                                             : op->getResult(0);
      assignment.carry(mesh.shardingOf(first).unreduced);
    }
    for (auto [operand, use] : llvm::zip_equal(op->getOperands(), rule.operands))
      assignment.offer(use, mesh.shardingOf(operand));
    for (auto [result, use] : llvm::zip_equal(op->getResults(), rule.results))
      assignment.offer(use, mesh.shardingOf(result));

    for (auto [number, operand] : llvm::enumerate(op->getOperands()))
      if (failed(takes(op, operand, assignment.operand(number))))
        return failure();
    for (auto [number, result] : llvm::enumerate(op->getResults()))
      if (failed(gives(op, result, assignment.result(number))))
        return failure();
    return success();
  }

  const Mesh mesh;
  const SymbolTable symbols;
};

struct VerifyShardings : impl::VerifyShardingsBase<VerifyShardings> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    if (Mesh(getOperation()).stageAxes().empty())
      return;
    Verifier verifier(getOperation());
    for (auto task : getOperation().getOps<func::FuncOp>())
      for (Operation &op : task.getOps())
        if (failed(verifier.verify(&op)))
          return signalPassFailure();
  }
};

} // namespace
} // namespace lfc::passes
