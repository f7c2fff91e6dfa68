// Finds the values that follow an extent, from the inputs that do, and marks the ops that need
// compute only its rows. The other rows of their results are then undefined.
//
// Padding has no effect on anything that matters, and its gradient is zero. So an op that mixes
// rows, and cannot be told to stop early, gets zeros in the place of those that are undefined.
//
// Whether a marked elementwise op really stops early is left to fusion. Integers may be addresses,
// so they are always computed in full.

#include "dialects/graph/Fusion.h"
#include "dialects/graph/GraphBuilder.h"
#include "passes/Passes.h"

#include <numeric>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_LIMITTOKENS
#include "passes/Passes.h.inc"

namespace {

struct ExtentInfo {
  ExtentAttr extent;
  bool hasUndefinedRows = false;
  /// Not 0 for a rank's share of the rows, of which all ranks have so many. All of it is computed.
  int64_t sharedRows = 0;
};

int64_t elementsFrom(Value value, int64_t dimension) {
  return ShapedType::getNumElements(shapeOf(value).drop_front(dimension));
}

bool isLeading(Value value, int64_t dimension) {
  return rowsBefore(shapeOf(value), dimension) == 1;
}

int64_t runOf(Value value, ExtentAttr extent) { return elementsFrom(value, 0) / extent.getSize(); }

ExtentAttr partOf(ExtentAttr whole, int64_t first, int64_t size) {
  return ExtentAttr::get(whole.getContext(), whole.getName(), size, whole.getUnit(),
                         whole.getFirst() + first, false);
}

/// The elements after the leading dimensions that a broadcast leaves in front, and in order.
int64_t blockOf(BroadcastOp op) {
  int64_t dimension = 0;
  for (auto [own, place] : llvm::enumerate(op.getDimensions())) {
    if (shapeOf(op.getInput())[own] > 1 &&
        rowsBefore(shapeOf(op), place) != rowsBefore(shapeOf(op.getInput()), own))
      break;
    ++dimension;
  }
  return elementsFrom(op.getInput(), dimension);
}

/// Of a matmul's operands, those whose rows are either the result's or the terms of its sums.
bool isStoredByRows(MatmulOp op, Value operand) {
  if (!op.getScales().empty())
    return false;
  return op.getTransposeLhs() ? !op.getTransposeRhs() && operand != op.getInit()
                              : operand == op.getLhs() || operand == op.getInit();
}

/// How an op takes an operand: as consecutive blocks of so many elements, each of which reaches
/// only the same share of the results. Empty where rows that do not matter are never read.
std::optional<int64_t> blockOf(OpOperand &use) {
  using Block = std::optional<int64_t>;
  Value value = use.get();
  Operation *op = use.getOwner();
  int64_t all = elementsFrom(value, 0);
  if (op->hasTrait<OpTrait::Elementwise>() || isa<ReshapeOp, RandomAtOp>(op))
    return 1;
  return TypeSwitch<Operation *, Block>(op)
      .Case([](BroadcastOp broadcast) { return blockOf(broadcast); })
      .Case<SplitOp, ConcatOp>([&](auto cut) { return elementsFrom(value, cut.getDimension()); })
      .Case([&](ReduceOp reduce) { return elementsFrom(value, reduce.getDimensions().front()); })
      .Case([&](SliceOp slice) {
        int64_t block = 1;
        for (auto share : slice.getShares().getAsRange<ShareAttr>())
          if (value == slice.getInput())
            block = std::max(block, elementsFrom(value, share.getDimension()));
        return block;
      })
      .Case([&](EmbeddingOp lookUp) { return value == lookUp.getIds() ? Block(1) : Block(); })
      .Case<ScatterOp, dist::RepeatOp>([](auto) { return Block(); })
      .Case([&](MatmulOp gemm) {
        return isStoredByRows(gemm, value) ? columnsOf(shapeOf(value)) : all;
      })
      .Case([&](BatchMatmulOp) { return elementsFrom(value, 1); })
      .Case<AttentionOp, AttentionGradOp>([&](auto attention) {
        if (shapeOf(value).size() != 4)
          return Block();
        bool isWhole = shapeOf(value)[0] == 1 &&
                       (!attention.getOrigin() || shapeOf(attention.getOrigin()).size() == 1);
        return Block(isWhole ? elementsFrom(value, 2) : all);
      })
      .Case<ScanOp, ScanGradOp, DeltaRuleOp, DeltaRuleGradOp>(
          [&](auto) { return shapeOf(value)[0] == 1 ? elementsFrom(value, 2) : all; })
      .Case([&](dist::CollectiveOp collective) {
        using enum dist::CollectiveKind;
        if (collective.getKind() == AllReduce || collective.getKind() == Permute)
          return int64_t{1};
        int64_t joined = dist::joins(collective.getKind()) ? collective.getJoined() : INT64_MAX;
        int64_t dealt = dist::deals(collective.getKind()) ? collective.getDealt() : INT64_MAX;
        return elementsFrom(value, std::min(joined, dealt));
      })
      .Default(Block(all));
}

/// The finest extent whose runs of `value` are whole blocks; null if all of it would be one run.
ExtentAttr inBlocks(ExtentAttr own, Value value, int64_t block) {
  int64_t factor = block / std::gcd(block, runOf(value, own));
  if (factor == 1 && (own.getSize() > 1 || block < elementsFrom(value, 0)))
    return own;
  if (own.getSize() % factor != 0 || own.getFirst() % factor != 0 || own.getSize() == factor)
    return nullptr;
  return ExtentAttr::get(own.getContext(), own.getName(), own.getSize() / factor,
                         own.getUnit() * factor, own.getFirst() / factor, false);
}

/// The rows that an op deals out among ranks, as they are before it; 0 if it deals none.
int64_t rowsDealt(Operation *op) {
  Value input = op->getOperand(0);
  auto collective = dyn_cast<dist::CollectiveOp>(op);
  bool deals = isa<SliceOp>(op) || (collective && dist::deals(collective.getKind()));
  return deals && shapeOf(input).size() > 1 && shapeOf(input)[0] == 1 &&
                 shapeOf(op->getResult(0)).size() > 1 &&
                 shapeOf(op->getResult(0))[1] < shapeOf(input)[1]
             ? shapeOf(input)[1]
             : 0;
}

/// Whether the model itself computes with an attention's log-sum-exp. Its tokens are its last
/// dimension, so it follows no extent, and all of it must be defined.
bool exposesLse(Operation *op) {
  return isa<AttentionOp>(op) && llvm::any_of(op->getResult(1).getUsers(), [](Operation *user) {
           return !isa<AttentionGradOp, WriteOp, CopyOp>(user);
         });
}

class ExtentPropagation {
public:
  /// `states` has what earlier tasks left for later ones, and gains what this one leaves.
  ExtentPropagation(const SymbolTable &symbols, DenseMap<Attribute, ExtentInfo> &states)
      : symbols(symbols), states(states) {}

  void run(Block &block) {
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(block))) {
      if (auto input = dyn_cast<InputOp>(op); input && input.getName() != "extent")
        known[input] = {input.getExtentAttr()};
      else if (auto read = dyn_cast<ReadOp>(op))
        known[read] = states.lookup(read.getStateAttr());
      else if (llvm::any_of(op->getOperands(), [&](Value each) { return known[each].extent; }) &&
               !passOn(dyn_cast<WriteOp>(op)) && !cutRows(dyn_cast<SplitOp>(op)) &&
               !joinRows(dyn_cast<ConcatOp>(op)) && !moveShares(op))
        limit(op);
    }
  }

private:
  bool passOn(WriteOp op) {
    if (!op || symbols.lookup<StateOp>(op.getState()).getKind() != MemoryKind::Activations)
      return false;
    states[op.getStateAttr()] = known[op.getValue()];
    return true;
  }

  /// Each part of a split between runs follows a part of the extent.
  bool cutRows(SplitOp op) {
    ExtentInfo whole = op ? known[op.getInput()] : ExtentInfo();
    if (!whole.extent || whole.sharedRows != 0 || !isLeading(op.getInput(), op.getDimension()))
      return false;
    int64_t run = runOf(op.getInput(), whole.extent), first = 0;
    if (llvm::any_of(op.getParts(), [&](Value part) { return elementsFrom(part, 0) % run != 0; }))
      return false;
    for (Value part : op.getParts()) {
      known[part] = {partOf(whole.extent, first, elementsFrom(part, 0) / run),
                     whole.hasUndefinedRows};
      first += elementsFrom(part, 0) / run;
    }
    return true;
  }

  bool joinRows(ConcatOp op) {
    ExtentAttr start = op ? known[op.getParts().front()].extent : nullptr;
    if (!start || !isLeading(op, op.getDimension()))
      return false;
    int64_t run = runOf(op.getParts().front(), start), size = 0;
    bool hasUndefinedRows = false;
    for (Value part : op.getParts()) {
      ExtentInfo own = known[part];
      if (!own.extent || own.sharedRows != 0 || runOf(part, own.extent) != run ||
          own.extent != partOf(start, size, own.extent.getSize()))
        return false;
      size += own.extent.getSize();
      hasUndefinedRows |= own.hasUndefinedRows;
    }
    known[op] = {partOf(start, 0, size), hasUndefinedRows};
    return true;
  }

  /// Ranks that share the rows fill their shares unevenly, so those are followed only until they
  /// have been gathered again.
  bool moveShares(Operation *op) {
    ExtentInfo source;
    for (OpOperand &use : op->getOpOperands())
      if (std::optional<int64_t> block = blockOf(use);
          block && known[use.get()].sharedRows != 0 && *block < elementsFrom(use.get(), 0))
        source = known[use.get()];
    auto gemm = dyn_cast<MatmulOp>(op);
    if (gemm && gemm.getTransposeLhs())
      return false;
    if (int64_t rows = rowsDealt(op); rows != 0 && known[op->getOperand(0)].extent) {
      source = known[op->getOperand(0)];
      source = {source.extent, false, source.sharedRows != 0 ? source.sharedRows : rows};
    } else if (auto gather = dyn_cast<dist::CollectiveOp>(op);
               gather && gather.getKind() == dist::CollectiveKind::AllGather &&
               gather.getJoined() == 1 && shapeOf(gather)[0] == 1 &&
               known[gather.getInput()].sharedRows != 0) {
      source = known[gather.getInput()];
      if (shapeOf(gather)[1] == source.sharedRows)
        source.sharedRows = 0;
    }
    if (!source.extent)
      return false;
    for (OpOperand &use : op->getOpOperands())
      if (blockOf(use))
        fill(use, nullptr);
    for (Value result : op->getResults())
      known[result] = source;
    return true;
  }

  /// What the op could follow: the finest that its operands offer, in blocks that suit them all.
  ExtentAttr extentFor(Operation *op) {
    ExtentAttr found;
    bool mixes = llvm::any_of(op->getOperands(), [&](Value each) { return mixed.contains(each); });
    for (OpOperand &use : op->getOpOperands())
      if (std::optional<int64_t> block = blockOf(use);
          block && known[use.get()].extent && known[use.get()].sharedRows == 0)
        if (ExtentAttr own = inBlocks(known[use.get()].extent, use.get(), *block)) {
          mixes |= found && !covers(found, own) && !covers(own, found);
          found = !found || covers(found, own) ? own : found;
        }
    if (mixes && op->hasTrait<OpTrait::Elementwise>())
      mixed.insert(op->getResult(0));
    if (mixes || exposesLse(op))
      return nullptr;
    // A sum of no terms has nothing to start from.
    auto gemm = dyn_cast<MatmulOp>(op);
    if (found && gemm && gemm.getTransposeLhs() && found.getFirst() > 0 && !gemm.getInit())
      return nullptr;
    return found;
  }

  void limit(Operation *op) {
    ExtentAttr extent = extentFor(op);
    bool readsUndefined = false;
    for (OpOperand &use : op->getOpOperands())
      readsUndefined |= blockOf(use) && known[use.get()].hasUndefinedRows;
    Type element = op->getNumResults() > 0 ? typeOf(op->getResult(0)).getElementType() : Type();
    bool isAddress = element && element.isInteger(32);

    ExtentAttr summed = known[op->getOperand(0)].extent;
    if (isa<StripSumOp>(op) && readsUndefined &&
        runOf(op->getOperand(0), summed) % columnsOf(shapeOf(op->getOperand(0))) == 0)
      setExtent(op, summed); // what it would skip is about to be zeros
    for (OpOperand &use : op->getOpOperands())
      if (std::optional<int64_t> block = blockOf(use);
          block && (isAddress || !covers(known[use.get()].extent, extent) ||
                    *block == elementsFrom(use.get(), 0)))
        fill(use, !isAddress && covers(extent, known[use.get()].extent) ? extent : nullptr);
    if (!extent)
      return;

    bool works = isLibraryCall(op) ? !isa<dist::CollectiveOp>(op) : isComputing(op);
    bool skips = works && !isAddress && (readsUndefined || !element.isInteger(1));
    if (skips)
      setExtent(op, extent);
    TypeSwitch<Operation *>(op).Case<ScanOp, ScanGradOp, DeltaRuleOp, DeltaRuleGradOp>(
        [&](auto scan) {
          GraphBuilder b(op);
          int64_t tokensInRun = shapeOf(scan.getValue())[1] / extent.getSize();
          scan.getCountMutable().assign(b.sizeOf(extent) * static_cast<double>(tokensInRun));
        });
    if (auto gemm = dyn_cast<MatmulOp>(op); gemm && gemm.getTransposeLhs())
      return;
    // An attention's log-sum-exp is read by its gradient alone, which follows the same extent.
    for (Value result : op->getResults().take_front(isa<AttentionOp>(op) ? 1 : op->getNumResults()))
      known[result] = {extent, skips || (readsUndefined && !isAddress)};
  }

  /// Puts zeros in the operand's undefined rows: up to the end of `reach`, or in all of them.
  void fill(OpOperand &use, ExtentAttr reach) {
    ExtentInfo own = known[use.get()];
    if (!own.hasUndefinedRows)
      return;
    GraphBuilder b(use.getOwner());
    Tensor x = b(use.get());
    // A value can be computed into one place only.
    bool isPlaced = isa<ConcatOp, WriteOp>(use.getOwner()) || isInit(use);
    Value made = isPlaced ? Value() : filled.lookup({x, reach});
    if (!made) {
      int64_t size = own.extent.getSize();
      const auto *leading = llvm::find_if(x.shape(), [](int64_t each) { return each > 1; });
      Tensor runs = leading != x.shape().end() && *leading == size
                        ? b.iota(x.shape(), leading - x.shape().begin())
                        : b.iota({size, runOf(x, own.extent)}, 0).reshape(x.shape());
      Tensor matters = less(runs, b.sizeOf(own.extent).forEachRow(x.shape()));
      // What was only widened is stored narrow again.
      Value stored = x.getDefiningOp<arith::ExtFOp>() ? x.getDefiningOp()->getOperand(0) : x;
      made = x.element().isInteger(1) ? select(matters, x, matters)
                                      : keepWhere(matters, x.widened()).to(elementOf(stored));
      setExtent(made.getDefiningOp(), reach);
      known[made] = {reach ? reach : own.extent, static_cast<bool>(reach)};
      made = b(made).to(x.element());
      known[made] = {reach ? reach : own.extent, static_cast<bool>(reach)};
      if (!isPlaced)
        filled[{x, reach}] = made;
    }
    use.set(made);
  }

  const SymbolTable &symbols;
  DenseMap<Attribute, ExtentInfo> &states;
  DenseMap<Value, ExtentInfo> known;
  /// Sums of different parts of the rows, which matter even where the last part to join is empty.
  DenseSet<Value> mixed;
  DenseMap<std::pair<Value, ExtentAttr>, Value> filled;
};

struct LimitTokens : impl::LimitTokensBase<LimitTokens> {
  /// A task comes after those that write what it reads of a micro-batch.
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto findExtent = [](InputOp op) { return WalkResult(failure(op.getExtent().has_value())); };
    if (!module.walk(findExtent).wasInterrupted())
      return markAllAnalysesPreserved();
    SymbolTable symbols(module);
    DenseMap<Attribute, SmallVector<func::FuncOp>> writers;
    for (auto task : module.getOps<func::FuncOp>())
      for (auto write : task.getOps<WriteOp>())
        if (symbols.lookup<StateOp>(write.getState()).getKind() == MemoryKind::Activations)
          writers[write.getStateAttr()].push_back(task);
    DenseMap<Attribute, Attribute> sources;
    for (auto transfer : module.getOps<exec::TransferOp>())
      sources[transfer.getTargetAttr()] = transfer.getSourceAttr();

    DenseMap<Attribute, ExtentInfo> states;
    DenseSet<Operation *> visited;
    std::function<void(func::FuncOp)> visit = [&](func::FuncOp task) {
      if (!visited.insert(task).second)
        return;
      for (auto read : task.getOps<ReadOp>()) {
        Attribute home = sources.lookup_or(read.getStateAttr(), read.getStateAttr());
        llvm::for_each(writers.lookup(home), visit);
        ExtentInfo left = states.lookup(home);
        states[read.getStateAttr()] = left;
      }
      ExtentPropagation(symbols, states).run(task.front());
    };
    llvm::for_each(module.getOps<func::FuncOp>(), visit);
  }
};

} // namespace
} // namespace lfc::passes
