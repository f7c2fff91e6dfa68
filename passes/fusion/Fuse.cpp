#include "dialects/graph/Fusion.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/memory/Placement.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_FUSE
#include "passes/Passes.h.inc"

namespace {

/// The users that are not free ops, looking through those that are.
SmallVector<Operation *> computingUsersOf(ValueRange values) {
  SmallVector<Operation *> open, found;
  for (Value value : values)
    llvm::append_range(open, value.getUsers());
  while (!open.empty()) {
    Operation *user = open.pop_back_val();
    if (isFree(user))
      llvm::append_range(open, user->getUsers());
    else
      found.push_back(user);
  }
  return found;
}

/// A tile of each quantized value lies in registers, which hold two, or in shared memory, which
/// holds a third. The backward pass of a gated activation makes as many.
bool quantizesTooMuch(ArrayRef<Operation *> ops) {
  llvm::SmallDenseSet<Value> values;
  for (Operation *op : llvm::make_filter_range(ops, llvm::IsaPred<QuantizeOp>))
    values.insert(op->getOperand(0));
  return values.size() > 3;
}

bool crossesFence(ArrayRef<Operation *> ops) {
  return llvm::any_of(ops, [&](Operation *op) {
    auto copy = dyn_cast<CopyOp>(op);
    return copy && copy.getFence() &&
           llvm::any_of(computingUsersOf(copy.getResult()),
                        [&](Operation *user) { return llvm::is_contained(ops, user); });
  });
}

bool findsMaximum(Operation *op) {
  auto reduce = dyn_cast<ReduceOp>(op);
  return reduce && reduce.getKind() == ReduceKind::Max;
}

/// The ops between two library calls, gathered into groups. Fusing across a call would gain little
/// and would keep values alive for longer.
///
/// Every op starts as its own group. Two groups merge if one feeds the other or both read the same
/// memory, if they have a common domain, and if no third group must run between them. Each merge
/// leaves one group fewer, so this ends.
class Stretch {
public:
  /// `ops` are computing ops and concatenations; the latter only order the groups.
  explicit Stretch(ArrayRef<Operation *> ops) : ops(ops) {
    for (auto [number, op] : llvm::enumerate(ops)) {
      groupOf[op] = number;
      groups.push_back({op});
    }
    claimProducersOfTiles();
    // A refused merge may succeed later: values for each row fit in once there is a row reduction.
    for (bool merged = true; merged;)
      merged = mergeProducers() || mergeSiblings();
  }

  auto fusibleGroups() {
    return llvm::make_filter_range(
        groups, [](const Group &group) { return !group.empty() && isComputing(group.front()); });
  }

private:
  using Group = SmallVector<Operation *>;

  std::optional<size_t> producerOf(Value operand) const {
    Value source = sourceOf(operand);
    auto found = groupOf.find(source ? source.getDefiningOp() : nullptr);
    return found == groupOf.end() ? std::nullopt : std::optional(found->second);
  }

  /// Rows and tiles cannot share a kernel, and what could join either should be made where it is
  /// used. So quantizations of one value go together first, with the ops that serve them alone.
  void claimProducersOfTiles() {
    DenseMap<Value, Operation *> firstOf;
    for (Operation *op : llvm::make_filter_range(ops, llvm::IsaPred<QuantizeOp>))
      tryMerge(groupOf[firstOf.try_emplace(op->getOperand(0), op).first->second], groupOf[op]);
    if (firstOf.empty())
      return;
    for (Operation *op : llvm::reverse(ops)) {
      SmallVector<Operation *> users = computingUsersOf(op->getResults());
      auto isTiled = [&](Operation *user) {
        return groupOf.contains(user) &&
               llvm::any_of(groups[groupOf[user]], llvm::IsaPred<QuantizeOp>);
      };
      if (llvm::all_of(users, isTiled))
        for (Operation *user : users)
          tryMerge(groupOf[user], groupOf[op]);
    }
  }

  bool mergeProducers() {
    bool merged = false;
    for (Operation *op : ops)
      for (Value operand : op->getOperands())
        if (std::optional<size_t> producer = producerOf(operand))
          merged |= tryMerge(*producer, groupOf[op]);
    return merged;
  }

  /// Sharing a small tensor that is broadcast saves nothing. Ops on scalars count as siblings all
  /// the same, since launching them is their whole cost. FP8's scales do not: each tensor would
  /// be kept until the amax of all the others was known.
  bool mergeSiblings() {
    DenseMap<Value, SmallVector<Operation *>> readers;
    bool merged = false;
    auto meet = [&](Value shared, Operation *op) {
      for (Operation *other : readers[shared])
        merged |= tryMerge(groupOf[other], groupOf[op]);
      readers[shared].push_back(op);
    };
    for (Operation *op : ops) {
      if (shapeOf(op->getResult(0)).empty() && llvm::none_of(groups[groupOf[op]], findsMaximum))
        meet(nullptr, op);
      for (Value operand : op->getOperands())
        if (Value source = sourceOf(operand);
            source && typeOf(source).getNumElements() >= typeOf(operand).getNumElements())
          meet(source, op);
    }
    return merged;
  }

  /// Whether `later` depends on `earlier` by way of another group.
  bool hasDetour(size_t earlier, size_t later) const {
    llvm::SmallSetVector<size_t, 8> reached;
    reached.insert(later);
    for (size_t next = 0; next < reached.size(); ++next)
      for (Operation *op : groups[reached[next]])
        for (Value operand : op->getOperands()) {
          std::optional<size_t> producer = producerOf(operand);
          if (producer == earlier && next > 0)
            return true;
          if (producer && producer != earlier)
            reached.insert(*producer);
        }
    return false;
  }

  bool tryMerge(size_t into, size_t from) {
    if (into == from || !isComputing(groups[into].front()) || !isComputing(groups[from].front()))
      return false;
    Group both = groups[into];
    llvm::append_range(both, groups[from]);
    if (!commonDomain(both) || quantizesTooMuch(both) || crossesFence(both) ||
        hasDetour(into, from) || hasDetour(from, into))
      return false;
    for (Operation *op : std::exchange(groups[from], {}))
      groupOf[op] = into;
    groups[into] = std::move(both);
    return true;
  }

  ArrayRef<Operation *> ops;
  SmallVector<Group> groups;
  DenseMap<Operation *, size_t> groupOf;
};

bool isUsedOutside(Value value, const DenseSet<Operation *> &members) {
  return llvm::any_of(computingUsersOf(value),
                      [&](Operation *user) { return !members.contains(user); });
}

/// A run of whole rows is passed as a view, so that equal runs share a kernel.
bool goesInside(Operation *op) {
  auto split = dyn_cast_if_present<SplitOp>(op);
  return isFree(op) && !(split && split.getDimension() == 0 && liesInMemory(split.getInput()) &&
                         layoutOfView(split.getInput()));
}

/// The one of these that holds all the others, if there is one. Null stands for all rows.
ExtentAttr extentCovering(ArrayRef<ExtentAttr> extents) {
  const auto *found = llvm::find_if(extents, [&](ExtentAttr outer) {
    return llvm::all_of(extents, [&](ExtentAttr inner) { return covers(outer, inner); });
  });
  return found == extents.end() ? nullptr : *found;
}

/// Puts a fusion of `members`, which are in order, beside them, and leaves them unused.
void outline(ArrayRef<Operation *> members) {
  auto body = std::make_unique<Block>();
  OpBuilder builder(members.front()->getContext());
  builder.setInsertionPointToEnd(body.get());
  IRMapping inside;
  SmallVector<Value> inputs, outputs;
  auto cloneInside = [&](Operation *op) {
    builder.clone(*op, inside)->setDiscardableAttrs(builder.getDictionaryAttr({}));
  };
  auto bringInside = [&](Value value) {
    SmallVector<Operation *> freeOps;
    while (value && !inside.contains(value) && goesInside(value.getDefiningOp())) {
      freeOps.push_back(value.getDefiningOp());
      value = freeOps.back()->getNumOperands() > 0 ? freeOps.back()->getOperand(0) : nullptr;
    }
    if (value && !inside.contains(value)) {
      inputs.push_back(value);
      inside.map(value, body->addArgument(value.getType(), value.getLoc()));
    }
    llvm::for_each(llvm::reverse(freeOps), cloneInside);
  };

  SmallVector<ExtentAttr> extents;
  DenseSet<Operation *> memberSet(members.begin(), members.end());
  llvm::SetVector<Location> locations;
  for (Operation *op : members) {
    llvm::for_each(op->getOperands(), bringInside);
    cloneInside(op);
    locations.insert(op->getLoc());
    for (Value result : op->getResults())
      if (isUsedOutside(result, memberSet)) {
        outputs.push_back(result);
        extents.push_back(extentOf(op));
      }
  }
  Location location = builder.getFusedLoc(locations.getArrayRef());
  YieldOp::create(builder, location,
                  llvm::map_to_vector(outputs, [&](Value value) { return inside.lookup(value); }));

  builder.setInsertionPoint(members.back());
  auto fusion =
      FusionOp::create(builder, location, ValueRange(outputs).getTypes(), inputs, nullptr);
  fusion.getBody().push_back(body.release());
  fusion->setDiscardableAttrs(members.back()->getDiscardableAttrDictionary());
  setExtent(fusion, extentCovering(extents));
  for (auto [old, result] : llvm::zip_equal(outputs, fusion.getResults()))
    old.replaceAllUsesWith(result);
}

struct Fuse : impl::FuseBase<Fuse> {
  void runOnOperation() override {
    for (Block *block : blocksOf(getOperation()))
      fuse(*block);
  }

  static void fuse(Block &block) {
    eraseUnused(block);
    SmallVector<SmallVector<Operation *>> groups;
    SmallVector<Operation *> ops;
    for (Operation &op : block) {
      if (isComputing(&op) || isa<ConcatOp>(op))
        ops.push_back(&op);
      if (!isLibraryCall(&op) && &op != block.getTerminator())
        continue;
      Stretch stretch(ops);
      llvm::append_range(groups, stretch.fusibleGroups());
      ops.clear();
    }

    for (auto &group : groups)
      llvm::sort(group, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
    for (auto &group : groups)
      outline(group);
    // The members go first: left in place, they would hoist the fusions that they now read.
    eraseUnused(block);
    hoistDefinitions(block);
  }
};

} // namespace
} // namespace lfc::passes
