#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/adapt/Fp8Scales.h"
#include "passes/optimizer/Storage.h"
#include "runtime/options/Mxfp4.h"
#include "runtime/options/Nf4.h"

#include <map>
#include <numeric>
#include <set>

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_GROUPPARAMETERS
#include "passes/Passes.h.inc"

namespace {

/// In elements: 256 bytes of bf16.
constexpr int64_t parameterAlignment = 128;
/// A model has about this many buckets or more, so that all but the last overlap the backward pass.
constexpr int64_t leastBuckets = 8;

/// What the tasks do with a parameter.
struct Uses {
  std::set<int64_t> ranks;
  std::set<StringRef> gradientTasks;
  std::optional<int64_t> layer;
  bool inF32 = false, inBf16 = false, onlyInFp8 = true;
};

/// What the members of a group have in common.
struct Kind {
  bool decayed;
  std::vector<int64_t> ranks, summed;
  /// The axes that cut them, and those of these that share experts out whole.
  std::vector<int64_t> cutting, homes;
  /// A bucket is reduced by the task that completes it, so it holds nothing of another's.
  std::set<StringRef> gradientTasks;
  std::optional<float> balancingRate;
  TrainingAttr training;
  /// Masters that a micro-batch reads cannot go to the host, and must not keep others from it.
  bool staysOnDevice;
  bool isPacked;
  /// Whether it is a base or packed, and is read in bf16 alone. That is then how it is stored.
  bool isBf16;
  /// How many elements share the scale of 4-bit codes, or 0.
  int64_t scaleRun;
  /// Whether store-fp8-weights can do without their bf16 copy.
  bool isFp8;

  Optimizer optimizer() const { return training ? training.getOptimizer() : Optimizer::AdamW; }
  auto key() const {
    return std::tuple(std::tie(decayed, ranks, summed, cutting, homes, gradientTasks, balancingRate,
                               staysOnDevice, isPacked, isBf16, scaleRun, isFp8),
                      training.getAsOpaquePointer());
  }
  bool operator<(const Kind &other) const { return key() < other.key(); }
};

/// Blocks of 4-bit codes are cut from the named tensor. Runs of this length, of a rank's own
/// elements, never straddle two of them.
int64_t scaleRunOf(ParameterOp parameter) {
  int64_t run =
      storageKindOf(parameter) == StorageKind::Nf4 ? nf4BlockElements : mxfp4BlockElements;
  for (auto segment : parameter.getSegments().getAsRange<SegmentAttr>()) {
    ArrayRef<int64_t> shape = segment.getShape();
    run = std::gcd(run, shape.back());
    for (CutAttr cut : segment.getCutList())
      if (cut.getDimension() + 1 == std::ssize(shape))
        for (int64_t block : cut.getBlocks().asArrayRef())
          run = std::gcd(run, block);
  }
  return run;
}

struct Bucket {
  Kind kind;
  SmallVector<ParameterOp> members;
  int64_t length = 0;
};

struct GroupParameters : impl::GroupParametersBase<GroupParameters> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    Mesh mesh(module);
    findUses();
    int64_t total = 0;
    for (auto parameter : module.getOps<ParameterOp>())
      total += parameter.getType().getNumElements();
    // At stage 3 a bucket is also what is gathered at a time, so it is a single layer.
    int64_t enough =
        zero == 3 ? 0
                  : std::min<int64_t>(bucketElements, total / mesh.pipelineRanks() / leastBuckets);

    std::vector<Bucket> buckets;
    std::map<Kind, size_t> open;
    for (auto parameter : module.getOps<ParameterOp>()) {
      Kind kind = kindOf(parameter, mesh);
      if (kind.scaleRun % nf4PerWord != 0) {
        bool isNf4 = storageKindOf(parameter) == StorageKind::Nf4;
        refuseRecipe(&getContext())
            << (isNf4 ? "lora.base is nf4" : "the base is MXFP4")
            << ", which needs rows of a multiple of " << nf4PerWord << " weights, but a rank has "
            << parameter.getType().getShape().back() << " of each row of " << parameter.getSymName()
            << (isNf4 ? "; set lora.base=none" : "; set model_overrides.quantization_config=null")
            << ", or lower parallel.tp if that cuts the rows";
        return signalPassFailure();
      }
      auto found = open.find(kind);
      bool begins = found == open.end();
      // Muon, offloading and FP8 work through whole buckets, so their size bounds the memory
      // needed.
      if (!begins && kind.decayed &&
          (!kind.summed.empty() || kind.optimizer() == Optimizer::Muon || offloads || kind.isFp8)) {
        Bucket &last = buckets[found->second];
        std::optional<int64_t> layer = usesOf(parameter).layer,
                               before = usesOf(last.members.back()).layer;
        begins =
            !layer || !before ||
            (layer != before &&
             last.length >= (kind.summed.empty() ? static_cast<int64_t>(bucketElements) : enough));
      }
      if (begins) {
        open[kind] = buckets.size();
        buckets.push_back({kind});
      }
      Bucket &bucket = buckets[open[kind]];
      bucket.members.push_back(parameter);
      parameter.setOffset(bucket.length);
      bucket.length += llvm::alignTo(parameter.getType().getNumElements(), parameterAlignment);
    }

    llvm::StringMap<int64_t> counts;
    for (const Bucket &bucket : buckets) {
      std::string name = bucket.kind.decayed ? "decayed" : "undecayed";
      if (bucket.kind.optimizer() != Optimizer::AdamW)
        name = stringifyOptimizer(bucket.kind.optimizer());
      int64_t number = counts[name]++;
      declareGroup(number == 0 ? name : name + std::to_string(number), bucket, mesh);
    }
    uses.clear();
  }

  Uses &usesOf(ParameterOp parameter) { return uses[parameter.getSymNameAttr()]; }

  void findUses() {
    for (auto [rank, program] : llvm::enumerate(exec::programsOf(getOperation())))
      for (func::FuncOp task : program.tasks) {
        for (auto weight : task.getOps<WeightOp>()) {
          Uses &own = uses[weight.getParameterAttr().getAttr()];
          own.ranks.insert(rank);
          own.layer = layerOf(weight);
          (weight.getType().getElementType().isBF16() ? own.inBf16 : own.inF32) = true;
          own.onlyInFp8 = own.onlyInFp8 && !onlyQuantizationsOf(weight).empty();
        }
        for (auto accumulate : task.getOps<AccumulateOp>()) {
          Uses &own = uses[accumulate.getParameterAttr().getAttr()];
          own.ranks.insert(rank);
          own.gradientTasks.insert(task.getName());
        }
      }
  }

  Kind kindOf(ParameterOp parameter, const Mesh &mesh) {
    const Uses &own = usesOf(parameter);
    Axes summed = mesh.axesOf(parameter.getSummedAttr());
    Axes cutting = mesh.shardingFor(parameter.getAxes()).cutting();
    bool isMatrix = parameter.getType().getRank() >= 2;
    StorageKind storageKind = storageKindOf(parameter);
    // What is frozen has no sum. It is sharded all the same, where that saves memory.
    if (optimizerOf(parameter) == Optimizer::Frozen && isMatrix &&
        (zero == 3 || (zero > 0 && !own.inF32 && storageKind == StorageKind::Masters)))
      summed = without(mesh.stageAxes(), cutting);
    // Vectors are too few to be worth rounding. Muon's one state alone would fill its word.
    bool isNarrow = own.inBf16 && !own.inF32;
    bool isPacked = packs && isMatrix &&
                    (optimizerOf(parameter) == Optimizer::AdamW ||
                     (optimizerOf(parameter) == Optimizer::Muon && isNarrow));
    CutAttr experts = firstSegmentOf(parameter).getExpertCut();
    return {isMatrix,
            own.ranks.empty() ? std::vector<int64_t>{0}
                              : std::vector(own.ranks.begin(), own.ranks.end()),
            {summed.begin(), summed.end()},
            {cutting.begin(), cutting.end()},
            experts ? experts.getAxes().asArrayRef().vec() : std::vector<int64_t>(),
            summed.empty() ? std::set<StringRef>() : own.gradientTasks,
            parameter.getBalancingRate()
                ? std::optional(parameter.getBalancingRate()->convertToFloat())
                : std::nullopt,
            parameter.getTrainingAttr(),
            offloads && own.inF32,
            isPacked,
            (storageKind == StorageKind::Base || isPacked) && isNarrow,
            hasFourBits(storageKind) ? scaleRunOf(parameter) : 0,
            storageKind == StorageKind::Masters && own.inBf16 && own.onlyInFp8};
  }

  void declareGroup(const std::string &name, const Bucket &bucket, const Mesh &mesh) {
    const Kind &kind = bucket.kind;
    bool inF32 = false, inBf16 = false;
    for (ParameterOp member : bucket.members) {
      member.setGroup(name);
      inF32 |= usesOf(member).inF32;
      inBf16 |= usesOf(member).inBf16;
    }
    // Vectors are too small to be worth a message for each micro-batch or layer, and a correction
    // bias needs the counts of all its experts.
    int64_t stage = kind.summed.empty() || kind.balancingRate
                        ? 0
                        : std::min<int64_t>(zero, kind.decayed ? 3 : 1);
    int64_t shards = stage > 0 ? mesh.sizeOf(kind.summed) : 1;
    bool isSmall =
        !kind.summed.empty() && bucket.length / shards < groupRowLength * parameterAlignment;
    int64_t length =
        llvm::alignTo(bucket.length, shards * (isSmall ? parameterAlignment : groupRowLength));
    int64_t replicas =
        mesh.sizeOf(mesh.stageAxes()) * std::ssize(kind.ranks) / mesh.sizeOf(kind.cutting) / shards;

    ModuleOp module = getOperation();
    GraphBuilder b(&getContext());
    auto state = [&](StringRef role, int64_t elements, Type type, MemoryKind memory) {
      return FlatSymbolRefAttr::get(
          b.declareState(module, name + "." + role, elements, type, memory));
    };
    Type element = kind.isBf16 ? Type(b.getBF16Type()) : b.getF32Type();
    FlatSymbolRefAttr masters, gradients, gathered, compute, scales;
    if (kind.scaleRun > 0) {
      masters = state("codes", length / shards / nf4PerWord, b.getI32Type(), MemoryKind::Weights);
      scales =
          state("scales", length / shards / kind.scaleRun, b.getF32Type(), MemoryKind::Weights);
    } else {
      masters = state("masters", length / shards, element, MemoryKind::Weights);
    }
    if (kind.optimizer() != Optimizer::Frozen)
      gradients = state("gradients", length / shards, element, MemoryKind::Gradients);
    bool isReadWhole = stage == 1 || stage == 2;
    if (inF32 && isReadWhole)
      gathered = state("gathered", length, b.getF32Type(), MemoryKind::Weights);
    if (inBf16 && (!kind.isBf16 || isReadWhole) && !scales)
      compute = state("compute", stage == 3 ? length / shards : length, b.getBF16Type(),
                      MemoryKind::Weights);
    b.setInsertionPoint(bucket.members.front());
    GroupOp::create(b, name, kind.decayed, length, kind.ranks, mesh.namesOf(kind.summed), stage,
                    shards, replicas, masters.getValue(), gradients, gathered, compute, nullptr,
                    kind.balancingRate ? b.getF32FloatAttr(*kind.balancingRate) : nullptr,
                    kind.training, scales, kind.isPacked);
  }

  DenseMap<StringAttr, Uses> uses;
};

} // namespace
} // namespace lfc::passes
