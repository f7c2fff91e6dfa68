#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/adapt/Fp8Scales.h"
#include "passes/optimizer/Storage.h"

#include <deque>
#include <map>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_STOREFP8WEIGHTS
#include "passes/Passes.h.inc"

namespace {

/// A group's weights in FP8, as they are and transposed, in the place of its bf16 copy. Each of
/// the two states is laid out and sharded as that copy is, and together they are as large.
class Fp8Copy {
public:
  Fp8Copy(GroupOp group, const Storage &storage) : group(group), storage(storage) {}

  /// Takes note of a read of the bf16 copy. False if FP8 cannot serve it.
  bool takes(ReadOp read) {
    Value source = read;
    if (group.getZero() == 3) {
      if (!read->hasOneUse() || !isa<dist::CollectiveOp>(*read->user_begin()))
        return false;
      source = read->user_begin()->getResult(0);
    }
    SmallVector<WeightQuantization> found = onlyQuantizationsOf(source);
    for (auto &[op, offset] : found) {
      offset += read.getOffset();
      Weight own{Shape(shapeOf(op.getInput())), op.getScaling(), op.getGrouped()};
      Weight &known = weights.try_emplace(offset, own).first->second;
      if (std::tie(known.shape, known.scaling, known.grouped) !=
              std::tie(own.shape, own.scaling, own.grouped) ||
          !isMember(offset, own.shape))
        return false;
      known.isNeeded[op.getTransposed()] = true;
    }
    uses.push_back({source.getDefiningOp(), found});
    return !found.empty();
  }

  /// The bf16 copy of all members, given what was to be written.
  Tensor whole(Tensor written) { return group.getZero() == 3 ? gather(written) : written; }

  void write(Tensor all) {
    GraphBuilder &b = all.getBuilder();
    std::array<SmallVector<std::pair<int64_t, Tensor>>, 2> pieces;
    for (auto &[offset, weight] : weights) {
      Tensor x = runOf(all, offset, weight.shape);
      if (weight.scaling == Scaling::Tensor) {
        Fp8Scale scale = scaleOfAll(x, e4m3);
        writeScales(weight.scales[0], b(scale.factor));
        x = x.widened() * b(scale.inverse);
      }
      for (bool transposed : {false, true}) {
        if (!weight.isNeeded[transposed])
          continue;
        auto op = QuantizeOp::create(b, x, weight.scaling, transposed, weight.grouped);
        pieces[transposed].emplace_back(offset, b(op.getValues()));
        if (op.getScales())
          writeScales(weight.scales[transposed], b(op.getScales()));
      }
    }

    bool isSharded = group.getZero() == 3;
    for (auto [state, own, role] : llvm::zip_equal(values, pieces, roles)) {
      if (own.empty())
        continue;
      if (!state)
        state = declare(b, role, isSharded ? group.getShardLength() : group.getLength(),
                        own.front().second.element());
      if (isSharded)
        b.write(state, 0,
                storage.mesh.block(layFlat(b, group.getLength(), own), 0,
                                   storage.mesh.axesOf(group.getSummed())));
      else
        for (auto [offset, piece] : own)
          b.write(state, offset, piece);
    }
  }

  /// After a `write`, which declares the states. A gather stays where it was, ahead of its use.
  void replaceQuantizations() {
    for (auto &[source, quantizations] : uses) {
      GraphBuilder early(source);
      std::array<Value, 2> gathered;
      for (auto [op, offset] : quantizations) {
        StateOp state = values[op.getTransposed()];
        Value &all = gathered[op.getTransposed()];
        if (group.getZero() == 3 && !all)
          all = gather(early.read(state, 0, group.getShardLength()));
        GraphBuilder b(op);
        ArrayRef<int64_t> shape = shapeOf(op.getValues());
        Value own = all ? runOf(b(all), offset, shape) : b.read(state, offset, shape);
        const Weight &weight = weights.at(offset);
        if (Value scales = op.getScales())
          scales.replaceAllUsesWith(b.read(weight.scales[op.getTransposed()], 0, shapeOf(scales)));
        else
          for (Operation *gemm : op->getUsers())
            cast<MatmulOp>(gemm).getScalesMutable()[1].set(b.read(weight.scales[0], 0, {}));
        op.getValues().replaceAllUsesWith(own);
      }
    }
  }

  GroupOp group;

private:
  /// Arrays are indexed by whether it is transposed. One scale for a tensor serves both.
  struct Weight {
    Shape shape;
    Scaling scaling;
    bool grouped;
    std::array<bool, 2> isNeeded = {};
    std::array<StateOp, 2> scales = {};
  };
  static constexpr std::array<StringLiteral, 2> roles = {"fp8", "fp8_transposed"};

  bool isMember(int64_t offset, ArrayRef<int64_t> shape) const {
    return llvm::any_of(storage.membersOf(group), [&](ParameterOp member) {
      return member.getOffset() == offset &&
             member.getType().getNumElements() == ShapedType::getNumElements(shape);
    });
  }

  static Tensor runOf(Tensor flat, int64_t offset, ArrayRef<int64_t> shape) {
    int64_t count = ShapedType::getNumElements(shape);
    Shape sizes = {offset, count, typeOf(flat).getNumElements() - offset - count};
    llvm::erase(sizes, 0);
    return flat.flattened().split(0, sizes)[offset > 0].reshape(shape);
  }

  Tensor gather(Tensor shard) const {
    return collective(dist::CollectiveKind::AllGather, shard, storage.channelOf(group, "weights"));
  }

  StateOp declare(GraphBuilder &b, const Twine &role, int64_t length, Type element) {
    return b.declareState(group->getParentOfType<ModuleOp>(), group.getSymName() + "." + role,
                          length, element, MemoryKind::Weights);
  }

  void writeScales(StateOp &state, Tensor scales) {
    GraphBuilder &b = scales.getBuilder();
    if (!state)
      state = declare(b, "fp8_scales" + Twine(scaleStates++), typeOf(scales).getNumElements(),
                      scales.element());
    b.write(state, 0, scales);
  }

  const Storage &storage;
  std::map<int64_t, Weight> weights; ///< by their offsets
  /// Each read or gather, and what is made of it.
  SmallVector<std::pair<Operation *, SmallVector<WeightQuantization>>> uses;
  std::array<StateOp, 2> values;
  int64_t scaleStates = 0;
};

struct StoreFp8Weights : impl::StoreFp8WeightsBase<StoreFp8Weights> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    Storage storage(module);
    if (failed(storage.checkGrouped()))
      return signalPassFailure();
    DenseMap<Attribute, SmallVector<ReadOp>> reads;
    module.walk([&](ReadOp read) { reads[read.getStateAttr()].push_back(read); });
    std::deque<Fp8Copy> copies;
    DenseMap<Attribute, Fp8Copy *> replacing;
    for (auto group : module.getOps<GroupOp>()) {
      // At stage 3 the update gathers the weights once more, which one micro-batch does not repay.
      if (!reads.contains(group.getComputeAttr()) || (group.getZero() == 3 && microBatches < 2))
        continue;
      Fp8Copy copy(group, storage);
      if (llvm::all_of(reads[group.getComputeAttr()],
                       [&](ReadOp read) { return copy.takes(read); }))
        replacing[group.getComputeAttr()] = &copies.emplace_back(copy);
    }
    if (copies.empty())
      return markAllAnalysesPreserved();

    for (auto task : module.getOps<func::FuncOp>())
      replaceWrites(task, replacing);
    for (Fp8Copy &copy : copies)
      copy.replaceQuantizations();
    for (auto task : module.getOps<func::FuncOp>())
      eraseUnused(task.front());
    for (Fp8Copy &copy : copies) {
      storage.state(copy.group.getComputeAttr()).erase();
      copy.group.removeComputeAttr();
    }
  }

  /// A group that is gathered is quantized while the next one travels.
  static void replaceWrites(func::FuncOp task, const DenseMap<Attribute, Fp8Copy *> &replacing) {
    auto writes = llvm::filter_to_vector(task.getOps<WriteOp>(), [&](WriteOp write) {
      return replacing.contains(write.getStateAttr());
    });
    auto wholes = llvm::map_to_vector(writes, [&](WriteOp write) -> Value {
      GraphBuilder b(write);
      return replacing.at(write.getStateAttr())->whole(b(write.getValue()));
    });
    for (auto [number, write] : llvm::enumerate(writes)) {
      Fp8Copy &copy = *replacing.at(write.getStateAttr());
      GraphBuilder b(write);
      if (copy.group.getShards() > 1 && number + 1 < writes.size())
        b.setInsertionPoint(writes[number + 1]);
      copy.write(b(wholes[number]));
      write.erase();
    }
  }
};

} // namespace
} // namespace lfc::passes
