#include "dialects/dist/Mesh.h"
#include "dialects/graph/Activations.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

#include "llvm/Support/SaveAndRestore.h"

#include <cmath>
#include <list>

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_EXPANDEXPERTS
#include "passes/Passes.h.inc"

namespace {

/// What the matmuls of every round have in common.
struct Plan {
  Activation activation = Activation::Silu;
  std::optional<double> limit, upOffset;
  ChannelAttr channel;
  int64_t rows = 0;     ///< a rank's own: one for each token and choice
  int64_t reserved = 0; ///< for its experts, in one round
  bool overflows = false;
  bool foldsAdapters = false;
  IntegerAttr meanRows; ///< null if the groups always fill the rows
};

/// One stack of the experts' matrices, with its adapter's two if it has one.
struct Stack {
  Value matrices, first, second;
};

/// A rank's tokens and how they are sorted: all that a round starts from.
struct Batch {
  Value routes; ///< null on one rank
  Value queue;  ///< where each of the rank's experts begins among all rows for them
  Value hidden, tokens, weights, pairs;
  Stack gateUp, down;
  Value bias;    ///< f32 [experts x parts, width], or null
  Value dResult; ///< null in the forward pass

  /// In the order of a repeat's operands.
  SmallVector<Value *> fields() {
    SmallVector<Value *> all = {&routes, &queue, &hidden, &tokens, &weights, &pairs};
    for (Value *field : {&gateUp.matrices, &down.matrices, &gateUp.first, &gateUp.second,
                         &down.first, &down.second, &bias, &dResult})
      if (*field)
        all.push_back(field);
    return all;
  }
};

/// An adapter's B, [experts, parts, width, rank], times its scale and as one matrix for each
/// expert, in which each part's rows take only that part's columns of the first matmul.
Tensor blockDiagonal(Tensor second, double scale) {
  GraphBuilder &b = second.getBuilder();
  ArrayRef<int64_t> own = second.shape();
  if (own.size() != 4)
    return (second.widened() * scale).to(second.element());
  Shape shape = {own[0], own[1], own[2], own[1], own[3]};
  return keepWhere(equal(b.iota(shape, 1), b.iota(shape, 3)),
                   second.widened().broadcast(shape, {0, 1, 2, 4}) * scale)
      .to(second.element())
      .reshape({own[0], own[1] * own[2], own[1] * own[3]});
}

/// The gradient of that B, from its matrix's.
Tensor diagonalBlocks(Tensor gradient, ArrayRef<int64_t> own, double scale) {
  if (own.size() != 4)
    return gradient * scale;
  GraphBuilder &b = gradient.getBuilder();
  Tensor all = gradient.reshape({own[0], own[1], own[2], own[1] * own[3]}), sum;
  for (auto [part, columns] : llvm::enumerate(all.splitEvenly(3, own[1]))) {
    Tensor parts = b.iota(own, 1);
    sum = sum ? select(equal(parts, parts.filled(part)), columns, sum) : columns;
  }
  return sum * scale;
}

/// A bias's gradient is a grouped GEMM with ones, of as few columns as every library takes.
constexpr int64_t columnsOfOnes = 8;

/// [experts, a x b] as [experts, b, a].
Tensor swapFactors(Tensor x, int64_t a) {
  return x.reshape({x.shape()[0], a, x.shape()[1] / a}).transpose({0, 2, 1});
}

using Totals = SmallVector<Value, 4>;

/// The experts' work on one round's rows. Its results are in the order of the rank's own rows.
class Round {
public:
  /// `number` is null for the first.
  Round(GraphBuilder &b, const Plan &plan, const Batch &batch, Tensor number)
      : b(b), plan(plan), batch(batch), element(typeOf(batch.hidden).getElementType()),
        offsets(b(batch.queue)) {
    if (number)
      offsets = offsets - number * static_cast<double>(plan.reserved);
    if (plan.overflows) {
      Tensor zero = offsets.filled(0), most = offsets.filled(plan.reserved);
      offsets = select(less(offsets, zero), zero, select(less(offsets, most), offsets, most));
    }
    shares = rowsAt(b(batch.weights).reshape({plan.rows, 1}), b(batch.pairs));
    input = sorted(batch.hidden);
    shares = exchange(CollectiveKind::ToExperts, shares);
    input = exchange(CollectiveKind::ToExperts, input);
    if (batch.bias)
      experts = expertOfEachRow();
    gateAndUp = project(input, batch.gateUp);
  }

  /// Both add to what the rounds before gave, or to nulls.
  Totals output(ValueRange before) {
    Factors factors = takeFactors();
    Tensor weighted = factors.weigh(activate(plan.activation, factors.gate)).to(element);
    return {sendBack(project(weighted, batch.down), before[0])};
  }

  /// Of the rows and their weights, and then of each matrix that is `wanted`, in the order of the
  /// op's results.
  Totals gradients(Value dResult, ValueRange before, ArrayRef<bool> wanted) {
    Totals totals(2 + wanted.size());
    auto addGradient = [&](size_t number, ArrayRef<int64_t> shape, Tensor dOutput, Tensor rows) {
      if (wanted[number])
        totals[2 + number] = gradientOf(shape, dOutput, rows,
                                        before[2 + llvm::count(wanted.take_front(number), true)]);
    };
    auto addGradients = [&](const Stack &own, size_t number, Projected dRows, Tensor dOutput,
                            Tensor rows, Tensor lowRank) {
      addGradient(number, shapeOf(own.matrices), dOutput, rows);
      if (!own.first)
        return;
      size_t adapter = (number == 1 && batch.gateUp.first ? 4 : 2) + (batch.bias ? 1 : 0);
      addGradient(adapter, shapeOf(own.first), dRows.lowRank, rows);
      addGradient(adapter + 1, shapeOf(own.second), dOutput,
                  lowRank ? lowRank : gemm(rows, own.first, true));
    };

    Tensor dRows = exchange(CollectiveKind::ToExperts, sorted(dResult));
    Projected dDownInput = projectBack(dRows, batch.down);
    Factors factors = takeFactors(); // first, as it may recompute a matmul
    Tensor dWeighted = dDownInput.sum().widened();
    auto [activation, slope] = activateWithSlope(plan.activation, factors.gate);
    Tensor weighted = factors.weigh(activation).to(element);
    Tensor dWeights = factors.timesUp(dWeighted * activation).rowSum().reshape({plan.reserved, 1});
    Tensor g = dWeighted * factors.weights;
    auto unlessHeld = [](Tensor isHeld, Tensor gradient) {
      return isHeld ? select(isHeld, gradient.filled(0), gradient) : gradient;
    };
    Tensor dGateUp = unlessHeld(factors.isGateHeld, factors.timesUp(g) * slope).to(element);
    if (factors.up)
      dGateUp = concat({dGateUp, unlessHeld(factors.isUpHeld, g * activation).to(element)}, 1);
    addGradients(batch.down, 1, dDownInput, dRows, weighted, {});
    Projected dInput = projectBack(dGateUp, batch.gateUp);
    totals[1] = exchange(CollectiveKind::FromExperts, dWeights, before[1]);
    totals[0] = sendBack(dInput, before[0]);
    addGradients(batch.gateUp, 0, dInput, dGateUp, input, gateAndUp.lowRank);
    if (batch.bias)
      addGradient(2, {offsets.shape()[0] - 1, dGateUp.shape()[1], columnsOfOnes}, dGateUp,
                  b.constant(typeOf(dGateUp).clone({plan.reserved, columnsOfOnes}), 1));
    llvm::erase(totals, nullptr);
    return totals;
  }

  /// Rows that stay on their rank lack any adapter's change, which is this. It is added as each
  /// token's rows are gathered, which saves a pass over them.
  Tensor unaddedChange;

private:
  /// The base's matmul, and with an adapter its first matmul and the change that follows from it,
  /// unless the base has started from that.
  struct Projected {
    Tensor base, lowRank, change;

    Tensor sum() const { return change ? base.widened() + change.widened() : base; }
  };

  struct Factors {
    Tensor gate, up, weights; ///< `up` is null in an expert with one matrix before its activation
    Tensor isGateHeld, isUpHeld; ///< at the limit, if there is one

    Tensor timesUp(Tensor x) const { return up ? x * up : x; }
    Tensor weigh(Tensor activation) const { return timesUp(activation) * weights; }
  };

  Tensor sendBack(const Projected &rows, Value init) {
    if (batch.routes)
      return exchange(CollectiveKind::FromExperts, rows.sum().to(element), init);
    unaddedChange = rows.change;
    return rows.base;
  }

  Projected project(Tensor rows, const Stack &own) {
    return withAdapter(rows, own.matrices, own.first, own.second, true);
  }
  Projected projectBack(Tensor dRows, const Stack &own) {
    return withAdapter(dRows, own.matrices, own.second, own.first, false);
  }
  Projected withAdapter(Tensor rows, Value matrices, Value first, Value second, bool transposed) {
    if (!first)
      return {gemm(rows, matrices, transposed)};
    Tensor base = plan.foldsAdapters ? Tensor() : gemm(rows, matrices, transposed);
    Tensor lowRank = gemm(rows, first, transposed), change = gemm(lowRank, second, transposed);
    change.getDefiningOp<GroupedMatmulOp>().setLowRank(true);
    return base ? Projected{base, lowRank, change}
                : Projected{gemm(rows, matrices, transposed, change), lowRank};
  }

  /// Each pass does this for itself, once it has all the operands, so that it takes one kernel.
  Factors takeFactors() {
    int64_t count = shapeOf(batch.gateUp.matrices)[1];
    auto parts = gateAndUp.base.splitEvenly(1, count);
    if (gateAndUp.change)
      for (auto [part, change] : llvm::zip_equal(parts, gateAndUp.change.splitEvenly(1, count)))
        part = Projected{part, {}, change}.sum();
    for (auto [number, part] : llvm::enumerate(parts)) {
      part = part.widened();
      if (batch.bias)
        part = part + rowsAt(b(batch.bias),
                             experts * static_cast<double>(count) + static_cast<double>(number));
    }
    Factors factors{parts[0], count > 1 ? parts[1] : Tensor(),
                    shares.flattened().alongRows(parts[0].shape().back())};
    if (plan.limit) {
      Tensor most = factors.gate.filled(*plan.limit), least = most.filled(-*plan.limit);
      Tensor up = factors.up, isLow = less(up, least);
      factors.isGateHeld = less(most, factors.gate);
      factors.isUpHeld = less(most, select(isLow, -up, up));
      factors.gate = select(factors.isGateHeld, most, factors.gate);
      factors.up = select(factors.isUpHeld, select(isLow, least, most), up);
    }
    if (plan.upOffset)
      factors.up = factors.up + *plan.upOffset;
    return factors;
  }

  /// Each row's expert among the rank's own. A row that no expert has counts as the last one's.
  Tensor expertOfEachRow() {
    Shape shape = {plan.reserved, offsets.shape()[0] - 1};
    Tensor begins = offsets.split(0, {shape[1], 1})[0].forEachRow(shape);
    Tensor later = onesWhere(less(b.iota(shape, 0), begins)).rowSum();
    return (static_cast<double>(shape[1] - 1) - later).to(b.getI32Type());
  }

  /// Each row's token of `x`.
  Tensor sorted(Value x) {
    return rowsAt(b(x).reshape({rowsOf(shapeOf(x)), shapeOf(x).back()}), b(batch.tokens));
  }

  Tensor exchange(CollectiveKind kind, Tensor x, Value init = nullptr) {
    if (!batch.routes)
      return x;
    int64_t rows = kind == CollectiveKind::ToExperts ? plan.reserved : plan.rows;
    return b(ExchangeOp::create(b, typeOf(x).clone({rows, x.shape()[1]}), kind, x, batch.routes,
                                init, plan.channel));
  }

  Tensor gemm(Tensor rows, Value matrices, bool transposed, Value init = nullptr) {
    ArrayRef<int64_t> matrix = shapeOf(matrices).drop_front();
    Type type = typeOf(rows).clone({rows.shape()[0], transposed ? rowsOf(matrix) : matrix.back()});
    return b(GroupedMatmulOp::create(b, type, rows, matrices, offsets, init, transposed, false,
                                     plan.meanRows, ValueRange()));
  }

  Tensor gradientOf(ArrayRef<int64_t> shape, Tensor dOutput, Tensor rows, Value init) {
    llvm::SaveAndRestore phase(b.phase, Phase::WeightGradient);
    return b(GroupedMatmulOp::create(b, RankedTensorType::get(shape, b.getF32Type()), dOutput, rows,
                                     offsets, init, false, true, plan.meanRows, ValueRange()));
  }

  GraphBuilder &b;
  const Plan &plan;
  Batch batch;
  Type element;
  Tensor offsets, input, shares, experts;
  Projected gateAndUp;
};

/// One use of the experts. Its gradient shares the sort and the first round with it.
class Expansion {
public:
  template <typename Op>
  Expansion(GraphBuilder &b, Op op, const Mesh &mesh, double reserve, bool foldsAdapters)
      : operands(op->getOperands().take_front(5)), b(b) {
    Axes axes = mesh.axesFor("experts");
    int64_t ranks = mesh.sizeOf(axes), own = shapeOf(op.getDown())[0];
    int64_t tokens = rowsOf(shapeOf(op.getIds())), chosen = shapeOf(op.getIds()).back();
    int64_t worst = ranks * tokens * std::min(chosen, own);
    experts = ranks * own;
    drops = op.getCapacity().has_value();
    if (drops)
      worst = std::min(worst, ranks * shapeOf(op.getIds())[0] * own * *op.getCapacity());

    plan.activation = op.getActivation();
    plan.foldsAdapters = foldsAdapters;
    if (op.getLimit())
      plan.limit = op.getLimit()->convertToFloat();
    if (op.getUpOffset())
      plan.upOffset = op.getUpOffset()->convertToFloat();
    plan.channel = mesh.channel("experts", axes);
    plan.rows = tokens * chosen;
    double wanted = std::ceil(reserve * plan.rows);
    plan.overflows = ranks > 1 && reserve > 0 && wanted < worst;
    plan.reserved = ranks == 1 ? plan.rows : plan.overflows ? static_cast<int64_t>(wanted) : worst;
    if (ranks > 1 || drops)
      plan.meanRows = b.getI64IntegerAttr(std::min(plan.rows, worst));

    // What is dropped goes to one more expert, which no rank has.
    auto integers = [&](int64_t count) { return RankedTensorType::get(count, b.getI32Type()); };
    ids = b(op.getIds()).reshape({tokens, chosen});
    auto order = DispatchOp::create(b, integers(plan.rows), integers(plan.rows), ids.getType(),
                                    integers(experts + 1 + drops), ids);
    places = b(order.getPlaces());
    batch = {nullptr,         order.getOffsets(), op.getHidden(),   order.getTokens(),
             op.getWeights(), order.getPairs(),   {op.getGateUp()}, {op.getDown()}};
    if (int64_t width = shapeOf(op.getDown())[2]; op.getBias())
      batch.bias = swapFactors(b(op.getBias()).widened(), width)
                       .reshape({own * shapeOf(op.getGateUp())[1], width});
    Stack *adapted = op.getAdaptsGateUp() ? &batch.gateUp : &batch.down;
    for (ValueRange rest = op.getAdapters(); !rest.empty(); rest = rest.drop_front(2)) {
      adapted->first = rest[0];
      adapted->second = blockDiagonal(b(rest[1]), op.getAdapterScale()->convertToFloat());
      adapted = &batch.down;
    }
    if (drops)
      batch.queue = b(batch.queue).split(0, {experts + 1, 1})[0];
    if (ranks > 1) {
      batch.routes = collective(CollectiveKind::AllGather, b(batch.queue).reshape({1, experts + 1}),
                                plan.channel);
      batch.queue = queueOf(b(batch.routes), mesh, axes);
    }
    first.emplace(b, plan, batch, Tensor());
  }

  void replace(ExpertsOp op) {
    Totals totals = inAllRounds(batch, 1, [](Round &round, const Batch &, ValueRange before) {
      return round.output(before);
    });
    op.getResult().replaceAllUsesWith(combined(b(totals[0])).reshape(shapeOf(op)));
  }

  void replace(ExpertsGradOp op) {
    Batch all = batch;
    all.dResult = op.getDResult();
    // A repeat would carry a frozen matrix's gradient even though nothing uses it.
    auto wanted = llvm::map_to_vector(op.getResults().drop_front(2),
                                      [](Value result) { return !result.use_empty(); });
    Totals totals = inAllRounds(all, 2 + llvm::count(wanted, true),
                                [&](Round &round, const Batch &own, ValueRange before) {
                                  return round.gradients(own.dResult, before, wanted);
                                });
    for (auto [number, isWanted] : llvm::enumerate(wanted))
      if (!isWanted)
        totals.insert(totals.begin() + 2 + number, nullptr);
    if (llvm::SaveAndRestore phase(b.phase, Phase::WeightGradient); op.getBias() && totals[4]) {
      ArrayRef<int64_t> shape = shapeOf(op.getBias());
      Tensor sums = b(totals[4]).split(2, {1, columnsOfOnes - 1})[0].reshape(shape);
      totals[4] = swapFactors(sums, shapeOf(op.getGateUp())[1]).reshape(shape);
    }
    for (size_t second = op.getBias() ? 6 : 5; second < totals.size(); second += 2)
      if (llvm::SaveAndRestore phase(b.phase, Phase::WeightGradient); totals[second])
        totals[second] = diagonalBlocks(b(totals[second]), shapeOf(op.getResult(second)),
                                        op.getAdapterScale()->convertToFloat());
    totals[0] = combined(b(totals[0])).reshape(shapeOf(op.getHidden()));
    totals[1] = rowsFor(b(totals[1]), places, ids).reshape(shapeOf(op.getWeights()));
    for (auto [result, total] : llvm::zip_equal(op.getResults(), totals))
      if (total)
        result.replaceAllUsesWith(total);
  }

  const SmallVector<Value> operands;

private:
  /// The sum is exact, since a layout in which a queue could pass 2^24 rows is refused.
  Tensor queueOf(Tensor routes, const Mesh &mesh, const Axes &axes) const {
    Tensor begins = mesh.block(routes.split(1, {experts, 1})[0], 1, axes);
    Tensor ends = mesh.block(routes.split(1, {1, experts})[1], 1, axes);
    int64_t own = ends.shape()[1];
    Tensor start = begins.splitEvenly(1, own)[0].flattened().alongRows(own);
    Tensor sums = (ends - start).widened().reduce(ReduceKind::Sum, 0).to(b.getI32Type());
    return concat({b.constant(typeOf(sums).clone(1), 0), sums}, 0);
  }

  Totals inAllRounds(Batch all, size_t count,
                     function_ref<Totals(Round &, const Batch &, ValueRange)> work) {
    Totals totals = work(*first, all, Totals(count));
    if (!plan.overflows)
      return totals;
    SmallVector<Value *> fields = all.fields();
    auto inputs = llvm::to_vector(llvm::make_pointee_range(llvm::drop_begin(fields)));
    auto repeat = RepeatOp::create(b, ValueRange(totals).getTypes(), all.routes, inputs, totals);

    OpBuilder::InsertionGuard guard(b);
    Block *body = b.createBlock(&repeat.getBody());
    for (Type type : repeat.getOperandTypes())
      body->addArgument(type, b.getLoc());
    for (auto [field, argument] : llvm::zip_first(fields, body->getArguments()))
      *field = argument;
    Value number = body->addArgument(RankedTensorType::get({}, b.getI32Type()), b.getLoc());
    Round round(b, plan, all, b(number));
    YieldOp::create(b, work(round, all, body->getArguments().drop_back().take_back(count)));
    return repeat.getTotals();
  }

  /// In f32, the rows at some choices' places, and zeros for those that were dropped.
  Tensor rowsFor(Tensor rows, Tensor at, Tensor choices) const {
    Tensor found = rowsAt(rows, at).widened();
    if (!drops)
      return found;
    choices = choices.alongRows(rows.shape().back());
    return select(less(choices, choices.filled(experts)), found, found.filled(0));
  }

  /// The sum of each token's rows.
  Tensor combined(Tensor rows) const {
    Tensor sum;
    int64_t chosen = ids.shape().back();
    for (auto [at, choices] :
         llvm::zip_equal(places.splitEvenly(1, chosen), ids.splitEvenly(1, chosen))) {
      Tensor term = rowsFor(rows, at.flattened(), choices.flattened());
      if (first->unaddedChange)
        term = term + rowsFor(first->unaddedChange, at.flattened(), choices.flattened());
      sum = sum ? sum + term : term;
    }
    return sum.to(rows.element());
  }

  GraphBuilder &b;
  Plan plan;
  Batch batch;
  int64_t experts = 0;
  bool drops = false;
  Tensor ids, places;
  std::optional<Round> first;
};

struct ExpandExperts : impl::ExpandExpertsBase<ExpandExperts> {
  using Base::Base;

  void runOnOperation() override {
    Block &block = getOperation().front();
    Mesh mesh(getOperation());
    GraphBuilder b(&getContext());
    std::list<Expansion> expansions;
    for (Operation &each : block)
      TypeSwitch<Operation *>(&each).Case<ExpertsOp, ExpertsGradOp>([&](auto op) {
        b.setInsertionPoint(op);
        b.actFor(op);
        auto known = llvm::find_if(expansions, [&](const Expansion &other) {
          return llvm::equal(other.operands, op->getOperands().take_front(5));
        });
        (known != expansions.end() ? *known
                                   : expansions.emplace_back(b, op, mesh, reserve.getValue(),
                                                             foldsAdapters && !generates(op)))
            .replace(op);
      });
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
