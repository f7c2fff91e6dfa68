#include "dialects/graph/GraphBuilder.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_FOLDADAPTERS
#include "passes/Passes.h.inc"

namespace {

/// Columns of `whole` from `first` on, which nothing else reads.
struct Columns {
  Value whole;
  int64_t first = 0;
};

Columns columnsBehind(Value value) {
  int64_t first = 0;
  for (; value.hasOneUse(); value = value.getDefiningOp()->getOperand(0)) {
    Operation *op = value.getDefiningOp();
    if (auto split = dyn_cast_if_present<SplitOp>(op);
        split && split.getDimension() + 1 == typeOf(value).getRank())
      first += split.getStart(cast<OpResult>(value).getResultNumber());
    else if (!isa_and_present<arith::ExtFOp, ReshapeOp>(op) ||
             columnsOf(shapeOf(op->getOperand(0))) != columnsOf(shapeOf(value)))
      return {value, first};
  }
  return {};
}

/// One adapter's matmul, and the sums that add its columns to those of a base.
struct Change {
  int64_t first = 0; ///< among the base's columns
  int64_t added = 0; ///< how many of its own
  /// Each sum, and which of its operands is the base's.
  SmallVector<std::pair<arith::AddFOp, unsigned>> sums;
};
using Changes = llvm::MapVector<MatmulOp, Change>;

/// Replaces each sum by one of its operands, which now holds both.
void dropSums(const Change &change, bool baseHasBoth) {
  for (auto [sum, base] : change.sums) {
    Value both = sum->getOperand(baseHasBoth ? base : 1 - base);
    auto widening = both.getDefiningOp<arith::ExtFOp>();
    for (Operation *user : llvm::to_vector(sum->getUsers()))
      if (widening && isa<arith::TruncFOp>(user))
        user->getResult(0).replaceAllUsesWith(widening.getIn());
    sum.getResult().replaceAllUsesWith(both);
  }
}

using OrderedChanges = ArrayRef<std::pair<MatmulOp, Change>>;

bool canBeJoined(MatmulOp base, OrderedChanges changes) {
  MatmulOp first = changes.front().first;
  auto isAlike = [&](MatmulOp gemm) {
    return gemm.getTransposeRhs() && !gemm.getInit() && !gemm.getBias() &&
           gemm.getLhs().getType() == first.getLhs().getType();
  };
  return changes.front().second.added < shapeOf(base).back() &&
         llvm::all_of(llvm::make_first_range(changes), isAlike);
}

/// One matmul for all of a base's columns. Its weight has the adapters' along its diagonal.
Tensor joinedChange(GraphBuilder &b, MatmulOp base, OrderedChanges changes) {
  MatmulOp first = changes.front().first;
  int64_t count = std::ssize(changes), rank = shapeOf(first.getRhs()).back(), reached = 0;
  SmallVector<Tensor> lowRanks, rows;
  auto zerosUpTo = [&](int64_t row) {
    if (row > reached)
      rows.push_back(b.constant(typeOf(first.getRhs()).clone({row - reached, count * rank}), 0));
  };
  for (auto [gemm, change] : changes) {
    zerosUpTo(change.first);
    Shape blocks = {change.added, count, rank};
    Tensor block = b.iota(blocks, 1);
    Tensor own = keepWhere(equal(block, block.filled(std::ssize(lowRanks))),
                           b(gemm.getRhs()).broadcast(blocks, {0, 2}).widened());
    rows.push_back(own.to(elementOf(gemm.getRhs())).reshape({change.added, count * rank}));
    lowRanks.push_back(b(gemm.getLhs()));
    reached = change.first + change.added;
  }
  zerosUpTo(shapeOf(base).back());
  auto joined = cast<MatmulOp>(b.clone(*first));
  b.setInsertionPoint(joined);
  joined.getLhsMutable().set(concat(lowRanks, lowRanks.front().rank() - 1));
  joined.getRhsMutable().set(concat(rows, 0));
  Shape shape(shapeOf(first));
  shape.back() = shapeOf(base).back();
  joined.getResult().setType(first.getType().clone(shape));
  b.setInsertionPoint(base);
  return b(joined).reshape(shapeOf(base));
}

Tensor changesSideBySide(GraphBuilder &b, MatmulOp base, OrderedChanges changes) {
  Shape shape(shapeOf(base));
  SmallVector<Tensor> parts;
  int64_t reached = 0;
  auto zerosUpTo = [&](int64_t column) {
    shape.back() = column - reached;
    if (column > reached)
      parts.push_back(b.constant(typeOf(base).clone(shape), 0));
  };
  for (auto [gemm, change] : changes) {
    zerosUpTo(change.first);
    shape.back() = change.added;
    parts.push_back(b(gemm).reshape(shape));
    reached = change.first + change.added;
  }
  zerosUpTo(shapeOf(base).back());
  return concat(parts, std::ssize(shape) - 1);
}

/// The low-rank matmuls are written first. The base's has arithmetic enough to hide reading them.
void startBaseFrom(MatmulOp base, Changes &changes, bool joins) {
  auto ordered = changes.takeVector();
  llvm::sort(ordered, [](auto &a, auto &b) { return a.second.first < b.second.first; });
  GraphBuilder b(base);
  base.getInitMutable().assign(joins && canBeJoined(base, ordered)
                                   ? joinedChange(b, base, ordered)
                                   : changesSideBySide(b, base, ordered));
  for (const Change &change : llvm::make_second_range(ordered))
    dropSums(change, /*baseHasBoth=*/true);
}

/// Where a collective stands between the base's matmul and the sum, the low-rank one adds in place.
bool addTo(Value base, MatmulOp gemm, const Change &change) {
  if (gemm.getInit() || base.getType() != gemm.getType())
    return false;
  dropSums(change, /*baseHasBoth=*/false);
  gemm.getInitMutable().assign(base);
  return true;
}

/// Where a projection is split, its base and its adapter each join the same parts' gradients.
void shareJoinedGradients(Block &block) {
  DenseMap<Value, ConcatOp> byFirstPart;
  for (ConcatOp joined : llvm::make_early_inc_range(block.getOps<ConcatOp>())) {
    auto unrounded = [](Value part) {
      return part.getDefiningOp<arith::TruncFOp>() ? part.getDefiningOp()->getOperand(0) : part;
    };
    auto areSame = [&](Value a, Value b) { return unrounded(a) == unrounded(b); };
    ConcatOp earlier =
        byFirstPart.try_emplace(unrounded(joined.getParts()[0]), joined).first->second;
    if (earlier != joined && earlier.getType() == joined.getType() &&
        llvm::equal(earlier.getParts(), joined.getParts(), areSame)) {
      joined.getResult().replaceAllUsesWith(earlier);
      joined.erase();
    }
  }
  eraseUnused(block);
}

struct FoldAdapters : impl::FoldAdaptersBase<FoldAdapters> {
  using Base::Base;

  void runOnOperation() override {
    DenseSet<std::pair<Attribute, size_t>> lowRank; // parameters' dimensions
    for (auto parameter : getOperation().getOps<ParameterOp>())
      for (auto [dimension, axis] : llvm::enumerate(parameter.getAxes()))
        if (cast<StringAttr>(axis) == "rank")
          lowRank.insert({parameter.getSymNameAttr(), dimension});
    if (lowRank.empty())
      return markAllAnalysesPreserved();
    auto sumsOverRank = [&](Value value) {
      auto gemm = value.getDefiningOp<MatmulOp>();
      auto weight = gemm ? gemm.getRhs().getDefiningOp<WeightOp>() : nullptr;
      return weight && !gemm.getTransposeLhs() &&
             lowRank.contains({weight.getParameterAttr().getAttr(), gemm.getTransposeRhs()});
    };
    // An input's gradient has a term for each adapter that reads it, and each round folds one.
    for (auto task : getOperation().getOps<func::FuncOp>()) {
      while (foldSums(task.front(), sumsOverRank)) {
        eraseUnused(task.front());
        hoistDefinitions(task.front());
      }
      shareJoinedGradients(task.front());
    }
  }

  bool foldSums(Block &block, function_ref<bool(Value)> isChange) const {
    llvm::MapVector<Value, Changes> byBase;
    for (auto sum : block.getOps<arith::AddFOp>()) {
      std::array sides = {columnsBehind(sum.getLhs()), columnsBehind(sum.getRhs())};
      if (!sides[0].whole || !sides[1].whole)
        continue;
      unsigned base = isChange(sides[1].whole) ? 0 : 1;
      auto [gemm, first] = sides[1 - base];
      if (!isChange(gemm) ||
          typeOf(gemm).getElementType() != typeOf(sides[base].whole).getElementType())
        continue;
      Change &change = byBase[sides[base].whole][gemm.getDefiningOp<MatmulOp>()];
      if (!change.sums.empty() && change.first != sides[base].first - first)
        continue;
      change.first = sides[base].first - first;
      change.added += columnsOf(shapeOf(sum));
      change.sums.emplace_back(sum, base);
    }

    bool changed = false;
    for (auto &[base, changes] : byBase) {
      changes.remove_if([](auto &each) { return each.second.added != shapeOf(each.first).back(); });
      if (changes.empty())
        continue;
      auto gemm = base.getDefiningOp<MatmulOp>();
      if (gemm && !gemm.getInit()) {
        startBaseFrom(gemm, changes, joins && !generates(gemm));
        changed = true;
      } else {
        changed |= addTo(base, changes.front().first, changes.front().second);
      }
    }
    return changed;
  }
};

} // namespace
} // namespace lfc::passes
