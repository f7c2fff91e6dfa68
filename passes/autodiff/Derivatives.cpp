#include "passes/autodiff/Derivatives.h"

#include "dialects/graph/Fusion.h"

#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

#include <numbers>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

ReverseSweep::ReverseSweep(GraphBuilder &builder, Block &block) : builder(builder) {
  DenseSet<StringAttr> frozen;
  for (auto parameter : block.getParentOp()->getParentOfType<ModuleOp>().getOps<ParameterOp>())
    if (optimizerOf(parameter) == Optimizer::Frozen || optimizerOf(parameter) == Optimizer::Local)
      frozen.insert(parameter.getSymNameAttr());
  auto isTrained = [&](WeightOp weight) {
    return weight && !frozen.contains(weight.getParameterAttr().getAttr());
  };
  for (Operation &op : block)
    if (isTrained(dyn_cast<WeightOp>(op)) ||
        (!isa<DetachOp>(op) &&
         llvm::any_of(op.getOperands(), [&](Value operand) { return active.contains(operand); })))
      for (Value result : op.getResults())
        if (isa<FloatType>(typeOf(result).getElementType()))
          active.insert(result);
}

void ReverseSweep::add(Value value, function_ref<Tensor()> term) {
  if (!active.contains(value))
    return;
  llvm::SaveAndRestore phase(builder.phase, sourceOf(value).getDefiningOp<WeightOp>()
                                                ? Phase::WeightGradient
                                                : Phase::InputGradient);
  Tensor gradient = term();
  if (auto weight = value.getDefiningOp<WeightOp>()) {
    AccumulateOp::create(builder, weight.getParameterAttr(), gradient.widened());
    return;
  }
  if (Tensor earlier = gradientOf(value))
    gradient = earlier.widened() + gradient.widened();
  gradients[value] = gradient.to(typeOf(value).getElementType());
}

void ReverseSweep::addLater(Value value, std::function<Tensor()> term) {
  deferred.push_back({value, std::move(term), builder.getLoc(), builder.layer});
}

void ReverseSweep::flush() {
  Location location = builder.getLoc();
  for (Deferred &entry : deferred) {
    llvm::SaveAndRestore layer(builder.layer, entry.layer);
    builder.setLoc(entry.location);
    add(entry.value, entry.term);
  }
  deferred.clear();
  builder.setLoc(location);
}

namespace {

/// The gradient of an elementwise op's operand, given its result's; null if there is no rule.
Tensor elementwiseGradient(Operation *op, unsigned operand, Tensor g) {
  GraphBuilder &b = g.getBuilder();
  Tensor x = b(op->getOperand(operand)), y = b(op->getResult(0));
  return TypeSwitch<Operation *, Tensor>(op)
      .Case<arith::AddFOp, arith::ExtFOp, arith::TruncFOp, CopyOp>([&](auto) { return g; })
      .Case([&](arith::SubFOp) { return operand == 0 ? g : -g; })
      .Case([&](arith::NegFOp) { return -g; })
      .Case([&](arith::MulFOp) { return g * b(op->getOperand(1 - operand)); })
      .Case([&](arith::DivFOp div) { return operand == 0 ? g / b(div.getRhs()) : -g * y / x; })
      .Case([&](arith::SelectOp choice) {
        Tensor condition = b(choice.getCondition()), zero = g.filled(0);
        return operand == 1 ? select(condition, g, zero) : select(condition, zero, g);
      })
      .Case([&](math::ExpOp) { return g * y; })
      .Case([&](math::LogOp) { return g / x; })
      .Case([&](math::SqrtOp) { return g * 0.5 / y; })
      .Case([&](math::RsqrtOp) { return g * (y * y * y * -0.5); })
      .Case([&](math::TanhOp) { return g * (1 - y * y); })
      .Case([&](math::ErfOp) {
        return g * ((-(x * x)).apply<math::ExpOp>() * (2 * std::numbers::inv_sqrtpi));
      })
      .Case([&](LogisticOp) { return g * (y * (1 - y)); })
      .Default([](Operation *) { return Tensor(); });
}

Shape otherDimensions(ArrayRef<int64_t> dimensions, int64_t rank) {
  return llvm::filter_to_vector<4>(llvm::seq(rank),
                                   [&](int64_t d) { return !llvm::is_contained(dimensions, d); });
}

/// Where `grad`'s results are the gradients of `op`'s first operands.
void addToOperands(Operation *op, Operation *grad, ReverseSweep &sweep) {
  for (OpResult gradient : grad->getResults())
    sweep.add(op->getOperand(gradient.getResultNumber()), [&] { return sweep.builder(gradient); });
}

/// A weight's gradient waits until the elementwise work that follows the input's is done. That
/// work recomputes the product's input anyway, so one kernel serves both.
void propagate(MatmulOp op, Tensor g, ReverseSweep &sweep) {
  GraphBuilder &b = sweep.builder;
  Tensor lhs = b(op.getLhs()), rhs = b(op.getRhs());
  bool transposeLhs = op.getTransposeLhs(), transposeRhs = op.getTransposeRhs();
  if (op.getBias())
    sweep.add(op.getBias(), [&] {
      return g.widened().reduce(ReduceKind::Sum, llvm::to_vector(llvm::seq(g.rank() - 1)));
    });
  if (op.getInit())
    sweep.add(op.getInit(), [&] { return g; });
  g = g.to(lhs.element());
  sweep.flush();

  sweep.add(lhs, [&] {
    return (transposeLhs ? matmul(rhs, g, {transposeRhs, true})
                         : matmul(g, rhs, {false, !transposeRhs}))
        .reshape(lhs.shape());
  });
  bool isWeight = rhs.getDefiningOp<WeightOp>();
  Type element = isWeight ? b.getF32Type() : rhs.element();
  sweep.addLater(rhs, [=] {
    return (transposeRhs ? matmul(g, lhs, {true, transposeLhs, {}, {}, element})
                         : matmul(lhs, g, {!transposeLhs, false, {}, {}, element}))
        .reshape(rhs.shape());
  });
  if (!isWeight)
    sweep.flush();
}

LogicalResult propagate(BatchMatmulOp op, Tensor g, ReverseSweep &sweep) {
  if (op.getTransposeLhs() || op.getTransposeRhs() || op.getAddendScale())
    return op.emitOpError() << "has a derivative only as scale x lhs x rhs + addend";
  GraphBuilder &b = sweep.builder;
  auto product = [&](Value like, Value lhs, Value rhs) {
    return b(BatchMatmulOp::create(b, like.getType(), lhs, rhs, nullptr, rhs == g, lhs == g,
                                   op.getScaleAttr(), nullptr));
  };
  sweep.add(op.getLhs(), [&] { return product(op.getLhs(), g, op.getRhs()); });
  sweep.add(op.getRhs(), [&] { return product(op.getRhs(), op.getLhs(), g); });
  if (op.getAddend())
    sweep.add(op.getAddend(), [&] { return g; });
  return success();
}

LogicalResult propagate(AttentionOp op, Tensor g, ReverseSweep &sweep) {
  if (sweep.gradientOf(op.getLse()))
    return op.emitOpError() << "has no derivative for its log-sum-exp";
  sweep.flush();
  auto grad = AttentionGradOp::create(sweep.builder, op.getQuery().getType(), op.getKey().getType(),
                                      op.getValue().getType(), op.getQuery(), op.getKey(),
                                      op.getValue(), op.getOutput(), op.getLse(), g, op.getRandom(),
                                      op.getOrigin(), op.getSpans(), op.getSettings());
  addToOperands(op, grad, sweep);
  return success();
}

void propagate(ConvolutionOp op, Tensor g, ReverseSweep &sweep) {
  GraphBuilder &b = sweep.builder;
  auto grad = ConvolutionGradOp::create(b, op.getType(), op.getWeight().getType(), op.getInput(),
                                        op.getWeight(), g, op.getPositions());
  addToOperands(op, grad, sweep);
}

LogicalResult propagate(ScanOp op, Tensor g, ReverseSweep &sweep) {
  if (op.getState())
    return op.emitOpError() << "has no derivative where it goes on from a state";
  GraphBuilder &b = sweep.builder;
  sweep.flush();
  auto grad =
      ScanGradOp::create(b, op->getOperands().take_front(4).getTypes(), op.getQuery(), op.getKey(),
                         op.getValue(), op.getLogDecay(), g, op.getPositions(), op.getChunkAttr());
  addToOperands(op, grad, sweep);
  return success();
}

void propagate(EmbeddingOp op, Tensor g, ReverseSweep &sweep) {
  GraphBuilder &b = sweep.builder;
  sweep.flush();
  sweep.add(op.getTable(), [&] {
    Tensor zeros = b.constant(op.getTable().getType().clone(b.getF32Type()), 0);
    return b(
        ScatterAddOp::create(b, zeros.getType(), zeros, op.getIds(), g, op.getPaddingIdAttr()));
  });
}

Type wideType(Value value) { return typeOf(value).clone(Float32Type::get(value.getContext())); }

void propagate(LossHeadOp op, Tensor g, ReverseSweep &sweep) {
  GraphBuilder &b = sweep.builder;
  SmallVector<Value> differentiated = {op.getHidden(), op.getWeight()};
  llvm::append_range(differentiated, op->getOperands().drop_front(3));
  SmallVector<Type> others;
  for (Value other : ArrayRef(differentiated).drop_front(2))
    others.push_back(other.getDefiningOp<WeightOp>() ? wideType(other) : other.getType());
  auto grad = LossHeadGradOp::create(
      b, op.getHidden().getType(), wideType(op.getWeight()), others, op.getHidden(), op.getWeight(),
      op.getTargets(), g, op.getBias(), op.getAdapter(), op.getVocabulary(), op.getSettingsAttr());
  for (auto [operand, gradient] : llvm::zip_equal(differentiated, grad->getResults()))
    sweep.add(operand, [&] { return b(gradient); });
}

void propagate(MoveRowsOp op, Tensor g, ReverseSweep &sweep) {
  sweep.add(op.getInput(), [&] {
    return sweep.builder(MoveRowsOp::create(sweep.builder, op.getInput().getType(), g,
                                            op.getTargets(), op.getSources()));
  });
}

void propagate(ExpertsOp op, Tensor g, ReverseSweep &sweep) {
  GraphBuilder &b = sweep.builder;
  sweep.flush();
  auto grad = ExpertsGradOp::create(
      b, op.getType(), op.getWeights().getType(), wideType(op.getGateUp()), wideType(op.getDown()),
      llvm::map_to_vector(op.getAdapters(), wideType), op.getHidden(), op.getIds(), op.getWeights(),
      op.getGateUp(), op.getDown(), op.getAdapters(), op.getAdaptsGateUpAttr(),
      op.getAdapterScaleAttr(), op.getCapacityAttr(), op.getActivationAttr(), g);
  SmallVector<Value> differentiated(op->getOperands());
  llvm::erase(differentiated, op.getIds());
  for (auto [operand, gradient] : llvm::zip_equal(differentiated, grad->getResults()))
    sweep.add(operand, [&] { return b(gradient); });
}

void propagate(SplitOp op, Tensor /*g*/, ReverseSweep &sweep) {
  sweep.add(op.getInput(), [&] {
    auto parts = llvm::map_to_vector(op.getParts(), [&](Value part) {
      Tensor gradient = sweep.gradientOf(part);
      return gradient ? gradient : sweep.builder(part).filled(0);
    });
    return concat(parts, op.getDimension());
  });
}

void propagate(ConcatOp op, Tensor g, ReverseSweep &sweep) {
  auto sizes = llvm::map_to_vector(op.getParts(),
                                   [&](Value part) { return shapeOf(part)[op.getDimension()]; });
  for (auto [part, gradient] : llvm::zip_equal(op.getParts(), g.split(op.getDimension(), sizes)))
    sweep.add(part, [&] { return gradient; });
}

void propagate(ReshapeOp op, Tensor g, ReverseSweep &sweep) {
  sweep.add(op.getInput(), [&] { return g.reshape(shapeOf(op.getInput())); });
}

LogicalResult propagate(BroadcastOp op, Tensor g, ReverseSweep &sweep) {
  if (!llvm::is_sorted(op.getDimensions()))
    return op.emitOpError() << "has a derivative only where it keeps the order of dimensions";
  sweep.add(op.getInput(), [&] {
    return g.widened().reduce(ReduceKind::Sum, otherDimensions(op.getDimensions(), g.rank()));
  });
  return success();
}

void propagate(BoundaryOp op, Tensor g, ReverseSweep &sweep) {
  sweep.add(op.getInput(),
            [&] { return sweep.builder(BoundaryOp::create(sweep.builder, g, op.getAxes())); });
}

LogicalResult propagate(ReduceOp op, Tensor g, ReverseSweep &sweep) {
  if (op.getKind() != ReduceKind::Sum)
    return op.emitOpError() << "has a derivative only as a sum";
  ShapedType input = op.getInput().getType();
  sweep.add(op.getInput(), [&] {
    return g.broadcast(input.getShape(), otherDimensions(op.getDimensions(), input.getRank()));
  });
  return success();
}

} // namespace

LogicalResult propagateGradients(Operation *op, ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(op->getResult(0));
  return TypeSwitch<Operation *, LogicalResult>(op)
      .Case<MatmulOp, EmbeddingOp, MoveRowsOp, LossHeadOp, ExpertsOp, SplitOp, ConcatOp, ReshapeOp,
            BoundaryOp, ConvolutionOp>([&](auto known) {
        propagate(known, g, sweep);
        return success();
      })
      .Case<BatchMatmulOp, AttentionOp, ScanOp, BroadcastOp, ReduceOp>(
          [&](auto known) { return propagate(known, g, sweep); })
      .Default([&](Operation *) -> LogicalResult {
        bool known = true;
        for (OpOperand &operand : op->getOpOperands())
          sweep.add(operand.get(), [&] {
            Tensor gradient = elementwiseGradient(op, operand.getOperandNumber(), g);
            known &= static_cast<bool>(gradient);
            return gradient ? gradient : sweep.builder(operand.get());
          });
        if (!known)
          return op->emitOpError() << "has no derivative";
        return success();
      });
}

} // namespace lfc::passes
