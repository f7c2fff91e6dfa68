#include "dialects/graph/MicroBatch.h"
#include "dialects/graph/Model.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/adapt/PeftNames.h"

#include "llvm/ADT/StringExtras.h"

#include <set>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_APPLYLORA
#include "passes/Passes.h.inc"

namespace {

enum class Side { A, B };

/// With B at zero, a local rule would never move it.
constexpr double localDeviation = 1e-4;

StringRef moduleOf(StringRef weight) { return weight.rsplit('.').first; }

/// As PEFT names it.
std::string adapterName(StringRef weight, Side side) {
  return (moduleOf(weight) + (side == Side::A ? ".lora_A." : ".lora_B.") +
          weight.rsplit('.').second)
      .str();
}

/// Oja's rule for a matrix `u` that maps x to y, from each sequence's means over its tokens:
/// mean(y) mean(x)^T - diag(mean(y^2)) u, with its columns at unit length.
void learnLocally(Tensor u, Tensor x, Tensor y, int64_t sideCount) {
  GraphBuilder &b = u.getBuilder();
  MicroBatch batch(b, x.shape()[0], x.shape()[1]);
  Tensor counts = batch.divisors();
  Shape shape = {x.shape()[0], batch.slots(), u.shape()[0], u.shape()[1]};
  auto mean = [&](Tensor each, int64_t dimension) {
    return (batch.sumBySequence(each) / counts.alongRows(each.shape().back()))
        .broadcast(shape, {0, 1, dimension});
  };
  Tensor outer = mean(y, 2) * mean(x, 3);
  Tensor change = outer - mean(y * y, 2) * u.forEachRow(shape);
  Tensor squares = atLeast((change * change).reduce(ReduceKind::Sum, 2), 1e-36);
  Tensor share = squares.apply<math::RsqrtOp>() / (b.scalarInput("row_count") * sideCount);
  AccumulateOp::create(
      b, u.getDefiningOp<WeightOp>().getParameterAttr(),
      (change * share.broadcast(shape, {0, 1, 3})).reduce(ReduceKind::Sum, {0, 1}));
}

struct ApplyLora : impl::ApplyLoraBase<ApplyLora> {
  using Base::Base;

  void runOnOperation() override {
    SymbolTable table(getOperation());
    symbols = &table;
    facts = modelFactsOf(getOperation());
    for (const std::string &target : targets)
      matches[target] = false;
    for (auto task : getOperation().getOps<func::FuncOp>()) {
      isTraining = !task.getOps<MinimizeOp>().empty();
      for (Operation *op : llvm::to_vector(llvm::make_pointer_range(task.front())))
        if (failed(adapt(op)))
          return signalPassFailure();
    }
    if (failed(checkTargets()))
      signalPassFailure();
  }

private:
  InFlightDiagnostic refuse() { return refuseRecipe(&getContext()); }

  ParameterOp frozenParameterOf(Value value) const {
    ParameterOp parameter = parameterBehind(value, *symbols);
    bool isBase = parameter && storageKindOf(parameter) != StorageKind::Masters;
    return isBase && ownerOf(parameter).empty() ? parameter : nullptr;
  }

  bool isTarget(StringRef weight, bool byDefault) {
    std::string name = loadedName(weight, facts.renamed);
    StringRef module = moduleOf(name);
    offered.insert(module.substr(module.rfind('.') + 1).str());
    bool found = targets.empty() && byDefault;
    for (StringRef ending = module; !ending.empty(); ending = ending.split('.').second)
      if (auto target = matches.find(ending); target != matches.end())
        found = target->second = true;
    return found;
  }

  LogicalResult checkTargets() {
    for (const std::string &target : targets)
      if (!matches.at(target))
        return refuse() << "lora.targets has " << target
                        << ", which takes no adapter in this model; "
                        << "write all-linear, or some of " << llvm::join(offered, ", ");
    if (localLayers > layerCount)
      return refuse() << "lora.local_layers is " << localLayers.getValue() << ", but the model has "
                      << layerCount << " layers; lower it";
    return success();
  }

  LogicalResult adapt(Operation *op) {
    layerCount = std::max(layerCount, layerOf(op).value_or(-1) + 1);
    if (auto experts = dyn_cast<ExpertsOp>(op))
      return success(succeeded(adaptExperts(experts, experts.getGateUp())) &&
                     succeeded(adaptExperts(experts, experts.getDown())));
    if (auto head = dyn_cast<LossHeadOp>(op))
      return adaptHead(head);
    if (auto head = dyn_cast<LogitsOp>(op))
      return adaptHead(head);
    if (auto attention = dyn_cast<SparseAttentionOp>(op); attention && attention.getUp())
      return adaptWeight(attention.getUpMutable()[0]);
    auto linear = dyn_cast<MatmulOp>(op);
    bool isLinear = linear && !linear.getTransposeLhs() && shapeOf(linear.getLhs()).size() >= 2 &&
                    shapeOf(linear.getRhs()).size() == 2;
    if (ParameterOp base = isLinear ? frozenParameterOf(linear.getRhs()) : nullptr) {
      firstReaders.try_emplace(linear.getLhs(), linear);
      bool isRouter = cast<StringAttr>(base.getAxes()[0]) == "scores";
      // Experts' biases and hyper-connections' matrices are no linear layer's.
      bool isBare = isRouter && !base.getSymName().ends_with(".weight");
      if (!isBare && isTarget(base.getSymName(), !isRouter))
        adaptMatmul(linear, base);
    }
    return success();
  }

  bool isLocal(const GraphBuilder &b) const { return b.layer && *b.layer < localLayers; }

  /// A is [..., rank, in] and B is [..., out, rank], however the base is stored.
  Tensor useAdapter(GraphBuilder &b, ParameterOp base, StringRef weight, Side side,
                    bool inputMajor) {
    Shape shape(base.getType().getShape());
    SmallVector<Attribute> axes(base.getAxes().getValue());
    if (inputMajor) {
      std::swap(shape[0], shape[1]);
      std::swap(axes[0], axes[1]);
    }
    size_t rankDimension = shape.size() - (side == Side::A ? 2 : 1);
    shape[rankDimension] = rank;
    axes[rankDimension] = b.getStringAttr("rank");
    auto type = RankedTensorType::get(shape, b.getF32Type());
    StringAttr name = b.getStringAttr(adapterName(loadedName(weight, facts.renamed), side));
    if (!symbols->lookup(name)) {
      // A has the variance that PEFT gives it.
      double deviation = side == Side::A ? 1 / std::sqrt(3.0 * shape.back())
                         : isLocal(b)    ? localDeviation
                                         : 0;
      ArrayAttr matrices = firstSegmentOf(base).getMatrices();
      if (matrices)
        matrices = b.getArrayAttr(llvm::map_to_vector(
            matrices.getAsValueRange<StringAttr>(), [&](StringRef each) -> Attribute {
              return b.getStringAttr(adapterName(loadedName(each, facts.renamed), side));
            }));
      auto segment = SegmentAttr::get(&getContext(), name, b.getDenseI64ArrayAttr(shape), 0,
                                      b.getF32FloatAttr(0), b.getF32FloatAttr(deviation), -1,
                                      nullptr, nullptr, matrices, nullptr);
      for (StringRef part : facts.beyondPeft)
        if (isTraining && name.getValue().contains(part))
          exec::noteFallback(
              getOperation(),
              "PEFT does not load this family's adapters on *" + part +
                  "; merge them with `lfc export`, or leave them out of lora.targets");
      OpBuilder plain(base);
      symbols->insert(ParameterOp::create(plain, base.getLoc(), name.getValue(), type,
                                          b.getArrayAttr(axes), b.getArrayAttr(segment), nullptr, 0,
                                          nullptr, nullptr, trainingOf(b, side)));
    }
    return b(WeightOp::create(b, type, name));
  }

  TrainingAttr trainingOf(GraphBuilder &b, Side side) {
    if (!isTraining)
      return TrainingAttr::get(&getContext(), Optimizer::Frozen, nullptr, nullptr, nullptr,
                               StorageKind::Masters);
    if (!isLocal(b))
      return nullptr;
    return TrainingAttr::get(&getContext(), Optimizer::Local,
                             b.getF32FloatAttr(localLr * (side == Side::A ? 1.0 : localLrRatio)),
                             nullptr, nullptr, StorageKind::Masters);
  }

  void adaptMatmul(MatmulOp linear, ParameterOp base) {
    auto split = linear->hasOneUse() ? dyn_cast<SplitOp>(*linear->user_begin()) : nullptr;
    GraphBuilder b(linear);
    Operation *whole = split ? split.getOperation() : linear;
    // The adapters of one input come before all its base's matmuls, so that none stands between the
    // elementwise ops that follow those, or between their gradients.
    Tensor x = b(linear.getLhs());
    b.setInsertionPoint(firstReaders.at(x));
    if (isTraining && dropout > 0) {
      Tensor state = b.randomState("hidden_dropout", moduleOf(base.getSymName()) + ".lora_dropout");
      Tensor uniform = MicroBatch(b, x.shape()[0], x.shape()[1]).random(state, x.shape());
      Tensor dropped = less(uniform, x.filled(dropout));
      Tensor kept = x * (1 / (1 - dropout));
      x = select(dropped, x.filled(0), kept);
    }
    MatmulOptions options{.transposeRhs = true, .exact = linear.getExact()};
    Tensor first = useAdapter(b, base, base.getSymName(), Side::A, !linear.getTransposeRhs());
    Tensor lowRank = matmul(x, first, options) * (alpha / rank);
    Tensor second = useAdapter(b, base, base.getSymName(), Side::B, !linear.getTransposeRhs());
    Tensor change = matmul(lowRank, second, options);
    if (isTraining && isLocal(b)) {
      learnLocally(first, x, lowRank, sideCount);
      learnLocally(second, lowRank, change, sideCount);
    }

    b.setInsertionPointAfter(whole);
    // Each part is added on its own, so that ranks can share both matmuls part by part.
    SmallVector<Tensor, 3> changes = {change};
    if (split)
      changes =
          change.split(split.getDimension(), llvm::map_to_vector(split.getParts(), [&](Value part) {
                         return shapeOf(part)[split.getDimension()];
                       }));
    for (auto [part, own] : llvm::zip_equal(whole->getResults(), changes)) {
      Tensor sum = b(part) + own;
      part.replaceAllUsesExcept(sum, sum.getDefiningOp());
    }
  }

  LogicalResult adaptExperts(ExpertsOp op, Value matrices) {
    ParameterOp base = frozenParameterOf(matrices);
    if (!base)
      return success();
    auto names = llvm::to_vector(firstSegmentOf(base).getMatrices().getAsValueRange<StringAttr>());
    // In PEFT, all-linear leaves out the experts of a model that is published with stacks.
    auto chosen = llvm::filter_to_vector(
        names, [&](StringRef name) { return isTarget(name, facts.stacking.empty()); });
    if (chosen.empty())
      return success();
    GraphBuilder b(op);
    if (chosen.size() < names.size())
      return refuse() << "lora.targets takes " << moduleOf(chosen.front()) << ", but a layer's "
                      << "experts are adapted all together, and their gate and up matrices too; "
                      << "name both of those, or neither";
    if (failed(checkPlain(b, moduleOf(chosen.front()))))
      return failure();
    for (Side side : {Side::A, Side::B})
      op.getExtrasMutable().append(useAdapter(b, base, base.getSymName(), side, false));
    op.setAdaptsGateUp(op.getAdaptsGateUp() || matrices == op.getGateUp());
    op.setAdapterScaleAttr(b.getF32FloatAttr(alpha / rank));
    return success();
  }

  /// The logits are never whole in memory, so the head itself takes the second matmul.
  template <typename Op>
  LogicalResult adaptHead(Op op) {
    ParameterOp base = frozenParameterOf(op.getWeight());
    if (!base)
      return success();
    ArrayAttr aliases = firstSegmentOf(base).getAliases(); // a tied head's own name
    StringRef name = aliases ? cast<StringAttr>(aliases[0]).getValue() : base.getSymName();
    if (!isTarget(name, false))
      return success();
    if (!op.getAdapter().empty())
      return refuse() << "lora.targets has the head, which has an adapter in the graph; remove one";
    GraphBuilder b(op);
    b.layer = layerCount - 1; // a pipeline would put what follows from weights alone first
    if (failed(checkPlain(b, moduleOf(name))))
      return failure();
    Tensor first = useAdapter(b, base, name, Side::A, false);
    Tensor second = useAdapter(b, base, name, Side::B, false);
    if (op.getSettings() && op.getSettings()->getUnitRows()) {
      op.getWeightMutable().set(merged(b(op.getWeight()), first, second));
      return success();
    }
    b.layer.reset();
    Tensor lowRank = matmul(b(op.getHidden()), first, {.transposeRhs = true}) * (alpha / rank);
    op.getAdapterMutable().assign(ValueRange{lowRank, second});
    return success();
  }

  /// For an op that multiplies by a linear layer's weight in a way of its own.
  LogicalResult adaptWeight(OpOperand &weight) {
    ParameterOp base = frozenParameterOf(weight.get());
    if (!base || !isTarget(base.getSymName(), true))
      return success();
    GraphBuilder b(weight.getOwner());
    if (failed(checkPlain(b, moduleOf(base.getSymName()))))
      return failure();
    Tensor first = useAdapter(b, base, base.getSymName(), Side::A, false);
    Tensor second = useAdapter(b, base, base.getSymName(), Side::B, false);
    weight.set(merged(b(weight.get()), first, second));
    return success();
  }

  /// The weight with its adapter added, as a head that takes each row at unit length needs it.
  Tensor merged(Tensor weight, Tensor first, Tensor second) const {
    GraphBuilder &b = weight.getBuilder();
    auto single = [](Tensor x) { return x.reshape({1, x.shape()[0], x.shape()[1]}); };
    Tensor own = single(weight);
    return b(BatchMatmulOp::create(b, own.getType(), single(second), single(first), own, false,
                                   false, b.getF32FloatAttr(alpha / rank), nullptr))
        .reshape(weight.shape());
  }

  LogicalResult checkPlain(const GraphBuilder &b, StringRef module) {
    if (!isTraining || (dropout == 0 && !isLocal(b)))
      return success();
    return refuse() << (dropout > 0 ? "lora.dropout" : "lora.local_layers")
                    << " is set, but the adapter of " << module
                    << " cannot have it; set that to 0, "
                    << "or list lora.targets without that module";
  }

  SymbolTable *symbols = nullptr;
  ModelFacts facts;
  bool isTraining = false;
  int64_t layerCount = 0;
  DenseMap<Value, Operation *> firstReaders;
  std::set<std::string> offered;
  llvm::StringMap<bool> matches; ///< whether each target has found a module
};

} // namespace
} // namespace lfc::passes
