// One sweep from the start decides every op, since lfc's graphs are pinned wherever it matters: by
// weights, by the residual stream's boundaries, and by attention.
//
// An op's factors take their axes from these, in order: its rule; the weights that it reads and the
// gradients that it makes, which never move; operands that are finished; operands that are not.
//
// Two things are put off. A sum stays unfinished while it passes through linear ops. And a value
// with an *open* dimension, one that no operand has decided (a literal, a broadcast, random
// numbers, RoPE's angles), is made anew in each sharding that a user asks for. So is a reshaped
// or widened value, so that its source goes straight to where it is needed, and is narrow on the
// way.

#include "dialects/dist/Assignment.h"
#include "dialects/graph/Fusion.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_PROPAGATESHARDINGS
#include "passes/Passes.h.inc"

namespace {

struct Known {
  Sharding sharding;
  SmallVector<bool, 4> open;
  /// How it would like to be cut once its sums are finished.
  Sharding preferred;
  std::optional<size_t> sequence; ///< that dimension
  bool isOnDemand = false;
};

/// A weight, or one with its adapter's matmul added.
bool isWeight(Value value) {
  Operation *op = value.getDefiningOp();
  return isa_and_present<WeightOp, ReshapeOp, BatchMatmulOp, arith::TruncFOp>(op) &&
         llvm::all_of(op->getOperands(), isWeight);
}

class Propagation {
public:
  Propagation(const Mesh &mesh, const SymbolTable &symbols) : mesh(mesh), symbols(symbols) {}

  LogicalResult run(Block &block) {
    for (Value argument : block.getArguments())
      settle(argument, Sharding::replicated(shapeOf(argument).size()));
    SmallVector<AccumulateOp> gradients;
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(block.without_terminator()))) {
      if (auto weight = dyn_cast<WeightOp>(op)) {
        settle(weight, mesh.shardingFor(parameterOf(weight).getAxes()));
        mesh.setShardings(op, known[weight].sharding);
      } else if (auto accumulate = dyn_cast<AccumulateOp>(op)) {
        gradients.push_back(accumulate);
        ParameterOp parameter = parameterOf(accumulate);
        Axes summed = unionOf(mesh.axesOf(parameter.getSummedAttr()),
                              known[accumulate.getValue()].sharding.unreduced);
        parameter.setSummedAttr(
            mesh.namesOf(without(summed, mesh.shardingFor(parameter.getAxes()).cutting())));
      } else if (isa<ReportOp>(op)) {
        Sharding term = Sharding::replicated(shapeOf(op->getOperand(0)).size());
        term.unreduced = mesh.stageAxes();
        op->setOperand(0, obtain(op->getOperand(0), term, op));
      } else if (auto shardable = dyn_cast<ShardingRuleOpInterface>(op)) {
        decide(op, ShardingRule(shardable, mesh));
      } else {
        return reportMissing<ShardingRuleOpInterface>(op);
      }
    }
    // Only now is each gradient's whole sum known. What was obtained may lie after these ops.
    obtained.clear();
    for (AccumulateOp accumulate : gradients) {
      ParameterOp parameter = parameterOf(accumulate);
      Sharding sharding = mesh.shardingFor(parameter.getAxes());
      sharding.unreduced = mesh.axesOf(parameter.getSummedAttr());
      accumulate->setOperand(0, obtain(accumulate.getValue(), sharding, accumulate));
    }
    eraseUnused(block);
    return success();
  }

private:
  template <typename Op>
  ParameterOp parameterOf(Op user) const {
    return symbols.lookup<ParameterOp>(user.getParameterAttr().getAttr());
  }

  void settle(Value value, const Sharding &sharding) {
    known[value] = {
        sharding, SmallVector<bool, 4>(sharding.dimensions.size()), {sharding.dimensions, {}}};
  }

  /// The sums that can pass through a linear op: all operands must have some, and no other user.
  /// Through a weight they pass in any case, since what comes out is much smaller.
  Axes carriedThrough(Operation *op, const ShardingRule &rule) {
    Axes unreduced, cutting;
    for (auto [operand, use] : llvm::zip_equal(op->getOperands(), rule.operands)) {
      const Sharding &own = known[operand].sharding;
      if (!rule.isLinear || (own.unreduced.empty() && !use.isCoefficient) ||
          (!operand.hasOneUse() && !isa<arith::ExtFOp, BatchMatmulOp>(op)))
        return {};
      unreduced = unionOf(unreduced, own.unreduced);
      cutting = unionOf(cutting, own.cutting());
    }
    return without(unreduced, cutting) == unreduced ? unreduced : Axes();
  }

  void pinWeights(Operation *op, const ShardingRule &rule, Assignment &assignment) {
    for (auto [operand, use] : llvm::zip_equal(op->getOperands(), rule.operands))
      if (isWeight(operand))
        assignment.offer(use, known[operand].sharding, true);
    for (auto [result, use] : llvm::zip_equal(op->getResults(), rule.results))
      for (Operation *user : result.getUsers())
        if (auto accumulate = dyn_cast<AccumulateOp>(user); accumulate && !isa<ReduceOp>(op))
          assignment.offer(use, mesh.shardingFor(parameterOf(accumulate).getAxes()), true);
  }

  /// Without sums to carry, it is what the op would do with finished operands.
  Assignment assign(Operation *op, const ShardingRule &rule, const Axes &carried) {
    Assignment assignment(rule, mesh);
    assignment.carry(carried);
    pinWeights(op, rule, assignment);
    for (bool finished : {true, false})
      for (auto [operand, use] : llvm::zip_equal(op->getOperands(), rule.operands))
        if (const Known &own = known[operand]; own.sharding.unreduced.empty() == finished)
          assignment.offer(use, carried.empty() ? own.preferred : own.sharding);
    return assignment;
  }

  void decide(Operation *op, const ShardingRule &rule) {
    auto isOpen = llvm::map_to_vector(rule.factors, [&](const ShardingRule::Factor &factor) {
      return !factor.fixed && !isLibraryCall(op); // which is too dear to repeat
    });
    std::optional<unsigned> sequence;
    for (auto [operand, use] : llvm::zip_equal(op->getOperands(), rule.operands)) {
      const Known &own = known[operand];
      for (auto [factors, open] : llvm::zip_equal(use.dimensions, own.open))
        for (unsigned factor : factors)
          isOpen[factor] &= open;
      if (own.sequence && !use.dimensions[*own.sequence].empty())
        sequence = use.dimensions[*own.sequence].front();
    }

    Assignment finished = assign(op, rule, {}), chosen = assign(op, rule, carriedThrough(op, rule));
    bool isOnDemand = isa<arith::ExtFOp, ReshapeOp>(op);
    for (auto [number, use] : llvm::enumerate(rule.results)) {
      Known own{chosen.result(number), {}, finished.result(number)};
      for (auto [dimension, factors] : llvm::enumerate(use.dimensions)) {
        own.open.push_back(llvm::any_of(factors, [&](unsigned each) { return isOpen[each]; }));
        // Made anew, it would not know how what it sums over is cut.
        isOnDemand |= own.open.back() && own.preferred.unreduced.empty();
        if (!factors.empty() && factors.front() == sequence)
          own.sequence = dimension;
      }
      Axes sums = std::exchange(own.preferred.unreduced, {});
      if (rule.scatters && own.sequence && mesh.scatters())
        own.preferred.dimensions[*own.sequence].append(sums);
      if (use.returnsTo)
        own.preferred = known[op->getOperand(*use.returnsTo)].preferred;
      if (auto names = op->getAttrOfType<ArrayAttr>("axes"); names && isa<InputOp, BoundaryOp>(op))
        takeNames(own, names);
      known[op->getResult(number)] = std::move(own);
    }
    for (Value result : op->getResults())
      known[result].isOnDemand = isOnDemand;
    if (!isOnDemand)
      apply(op, chosen, op);
  }

  void takeNames(Known &own, ArrayAttr names) const {
    own.preferred = mesh.shardingFor(names);
    for (auto [dimension, name] : llvm::enumerate(names.getAsValueRange<StringAttr>()))
      if (name == "sequence")
        own.sequence = dimension;
  }

  void apply(Operation *op, const Assignment &assignment, Operation *user) {
    for (OpOperand &operand : op->getOpOperands())
      operand.set(obtain(operand.get(), assignment.operand(operand.getOperandNumber()), user));
    mesh.setShardings(op, llvm::map_to_vector(op->getResults(), [&](OpResult result) {
                        return assignment.result(result.getResultNumber());
                      }));
  }

  /// `value` in this sharding, made before `user` unless it has been already. It recurses only
  /// through values that are made on demand.
  Value obtain(Value value, const Sharding &sharding, Operation *user) {
    std::pair key(value, mesh.attributeOf(sharding));
    if (Value earlier = obtained.lookup(key))
      return earlier;
    if (known[value].isOnDemand) {
      Operation *op = value.getDefiningOp(), *copy = op->clone();
      unsigned number = cast<OpResult>(value).getResultNumber();
      ShardingRule rule(cast<ShardingRuleOpInterface>(op), mesh);
      Assignment assignment(rule, mesh);
      assignment.carry(rule.isLinear ? sharding.unreduced : Axes());
      pinWeights(op, rule, assignment);
      assignment.offer(rule.results[number], sharding);
      apply(copy, assignment, user);
      value = OpBuilder(user).insert(copy)->getResult(number);
    }
    if (mesh.shardingOf(value) != sharding) {
      GraphBuilder b(user);
      value = ReshardOp::create(b, value);
      mesh.setShardings(value.getDefiningOp(), sharding);
    }
    return obtained[key] = value;
  }

  const Mesh &mesh;
  const SymbolTable &symbols;
  DenseMap<Value, Known> known;
  DenseMap<std::pair<Value, ShardingAttr>, Value> obtained;
};

struct PropagateShardings : impl::PropagateShardingsBase<PropagateShardings> {
  void runOnOperation() override {
    Mesh mesh(getOperation());
    if (mesh.stageAxes().empty())
      return;
    SymbolTable symbols(getOperation());
    for (auto task : getOperation().getOps<func::FuncOp>())
      if (failed(Propagation(mesh, symbols).run(task.front())))
        return signalPassFailure();
  }
};

} // namespace
} // namespace lfc::passes
