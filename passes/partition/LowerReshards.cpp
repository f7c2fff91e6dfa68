#include "dialects/dist/Mesh.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_LOWERRESHARDS
#include "passes/Passes.h.inc"

namespace {

/// Takes a value to another sharding by steps that shrink it first and grow it last.
///
/// A dimension's axes can only be added and removed at their inner end. Each step removes an axis
/// that is out of place, finishes a sum, or puts an axis in its final place, so this ends.
class ReshardLowering {
public:
  ReshardLowering(ReshardOp op, const Mesh &mesh)
      : b(op), mesh(mesh), value(op.getInput()), now(mesh.shardingOf(value)),
        goal(mesh.shardingOf(op.getResult())) {}

  Value lower() {
    while (shrink() || finishSums() || exchange() || gather()) {
    }
    if (Axes fresh = without(goal.unreduced, now.unreduced); !fresh.empty()) {
      now.unreduced = goal.unreduced;
      step(UnreduceOp::create(b, value, mesh.namesOf(fresh)));
    }
    return value;
  }

private:
  auto dimensions() const { return llvm::seq<int64_t>(now.dimensions.size()); }
  size_t inPlace(int64_t d) const {
    return llvm::mismatch(now.dimensions[d], goal.dimensions[d]).first - now.dimensions[d].begin();
  }
  ArrayRef<int64_t> surplus(int64_t d) const {
    return ArrayRef(now.dimensions[d]).drop_front(inPlace(d));
  }
  /// The axes that can be added to a dimension next.
  ArrayRef<int64_t> wanted(int64_t d) const {
    return surplus(d).empty() ? ArrayRef(goal.dimensions[d]).drop_front(inPlace(d))
                              : ArrayRef<int64_t>();
  }

  void step(Operation *op) {
    mesh.setShardings(op, now);
    value = op->getResult(0);
  }

  void communicate(CollectiveKind kind, const Axes &axes, int64_t joined, int64_t dealt) {
    if (joins(kind))
      now.dimensions[joined].pop_back_n(axes.size());
    if (deals(kind))
      now.dimensions[dealt].append(axes);
    if (sums(kind))
      now.unreduced = without(now.unreduced, axes);
    step(CollectiveOp::create(b, value.getType(), kind, value, mesh.channel("activations", axes),
                              joined, dealt, nullptr));
  }

  bool shrink() {
    Axes used = unionOf(now.cutting(), now.unreduced);
    for (int64_t d : dimensions())
      if (Axes axes(wanted(d).take_until([&](int64_t a) { return llvm::is_contained(used, a); }));
          !axes.empty()) {
        now.dimensions[d].append(axes);
        step(KeepOp::create(b, value, d, mesh.namesOf(axes)));
        return true;
      }
    for (int64_t d : dimensions())
      if (Axes axes(wanted(d).take_while(
              [&](int64_t a) { return llvm::is_contained(now.unreduced, a); }));
          !axes.empty()) {
        communicate(CollectiveKind::ReduceScatter, axes, 0, d);
        return true;
      }
    return false;
  }

  bool finishSums() {
    Axes axes = without(now.unreduced, unionOf(goal.unreduced, goal.cutting()));
    if (!axes.empty())
      communicate(CollectiveKind::AllReduce, axes, 0, 0);
    return !axes.empty();
  }

  bool exchange() {
    for (int64_t from : dimensions())
      for (int64_t to : dimensions())
        for (size_t count = std::min(surplus(from).size(), wanted(to).size()); count > 0; --count)
          if (surplus(from).take_back(count) == wanted(to).take_front(count)) {
            communicate(CollectiveKind::AllToAll, Axes(wanted(to).take_front(count)), from, to);
            return true;
          }
    return false;
  }

  /// An axis that the goal has elsewhere is gathered only when nothing else is left.
  bool gather() {
    Axes needed = goal.cutting();
    for (bool sparing : {true, false})
      for (int64_t d : dimensions()) {
        ArrayRef<int64_t> axes = surplus(d);
        size_t count = sparing ? 0 : std::min<size_t>(1, axes.size());
        while (count < axes.size() && !llvm::is_contained(needed, axes.drop_back(count).back()))
          ++count;
        if (count > 0) {
          communicate(CollectiveKind::AllGather, Axes(axes.take_back(count)), d, 0);
          return true;
        }
      }
    return false;
  }

  GraphBuilder b;
  const Mesh &mesh;
  Value value;
  Sharding now;
  const Sharding goal;
};

struct LowerReshards : impl::LowerReshardsBase<LowerReshards> {
  void runOnOperation() override {
    Mesh mesh(getOperation());
    for (auto reshard : llvm::make_early_inc_range(getOperation().getOps<ReshardOp>())) {
      reshard.getResult().replaceAllUsesWith(ReshardLowering(reshard, mesh).lower());
      reshard.erase();
    }
  }
};

} // namespace
} // namespace lfc::passes
