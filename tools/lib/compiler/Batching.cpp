#include "tools/lib/compiler/Batching.h"

#include "codegen/targets/AttentionLibrary.h"

using namespace mlir;

namespace lfc {
namespace {

using models::Task;

/// More sequences than this to a micro-batch would only make its sums by sequence dearer.
constexpr int64_t usualSlots = 128, mostPackedPairs = 64;

/// A CPU packs each weight once for all its rows, which costs as much as about 24 of them do. A
/// GPU's multiprocessors need several tiles each of even the narrowest result.
/// Each expert's matmuls also need rows enough to hide reading its weights.
int64_t fullSpeedTokens(const CompileOptions &options, const ModelTraits &model) {
  int64_t tokens =
      std::max((16 << 20) / model.width, 1024 * model.expertsPerChosen / options.parallel.ep);
  return options.target.gpu ? std::clamp<int64_t>(tokens, 4096, 16384) : 512;
}

int64_t pairsPerSequence(const CompileOptions &options) {
  return options.objective.packed && options.objective.sideCount() == 2
             ? std::min(options.seqLength, mostPackedPairs)
             : 1;
}

/// Whether the prompt of a pair, or of a group of completions, is computed once, where its
/// sequences lie end to end.
bool sharesPrompts(const CompileOptions &options, const ModelTraits &model) {
  const std::optional<codegen::GpuDescription> &gpu = options.target.gpu;
  // A GPU's library cannot, and is worth more than this only against the plain kernels.
  if (gpu && gpu->hasAttentionLibrary && (!gpu->mma || options.kernels == "library"))
    return false;
  bool hasDropout = model.hasDropout || (options.lora && options.lora->dropout > 0);
  // A scan's state and a run of compressed tokens cannot fork, and a ring skips the blocks that a
  // window cannot reach.
  bool hasSiblings =
      options.objective.sideCount() == 2 || options.objective.rollouts.generations > 1;
  return hasSiblings && !hasDropout && !model.hasScans && !model.compresses &&
         !model.followsLengths && options.balancing.capacityFactor == 0 &&
         !(model.hasWindow && options.parallel.cp > 1 && options.parallel.cpMode == "ring");
}

/// Whether so many sequences of fine-tuning may be packed end to end, with attention on tensor
/// cores wherever they would have it on their own.
bool liesEndToEnd(const CompileOptions &options, const ModelTraits &model, int64_t size) {
  const std::optional<codegen::GpuDescription> &gpu = options.target.gpu;
  bool hasRing = options.parallel.cp > 1 && options.parallel.cpMode == "ring";
  int64_t sequences = size * options.objective.sideCount();
  // What a deterministic backward pass stores is no larger for a micro-batch that has one
  // sequence's length.
  schema::AttentionCall call{.batch = 1,
                             .length = static_cast<uint64_t>(sequences * options.seqLength),
                             .keySize = model.keySize,
                             .valueSize = model.valueSize,
                             .hasSpans = true,
                             .hasDropout = model.dropsScores,
                             .deterministic = options.deterministic && sequences > 1};
  return !gpu || pairsPerSequence(options) > 1 || sharesPrompts(options, model) ||
         (gpu->mma && options.kernels == "own") ||
         codegen::prefersPackedSamples(*gpu, call, hasRing);
}

/// Longer chunks run nearer the peak, but pad attention and scans more on a short prompt.
void addCaches(models::BatchShape &shape, const CompileOptions &options) {
  const int64_t chunk = options.target.host ? 64 : 256;
  if (options.objective.task == Task::Generate) {
    shape.sequences = options.microBatchSize;
    shape.chunk = std::min(options.seqLength, chunk);
  } else if (options.objective.samples() && !options.isExcerpt) {
    shape.replicas = options.parallel.dp;
    shape.sequences = samplingBatchSizeOf(options);
    shape.chunk = std::min(std::clamp<int64_t>(64 * chunk / shape.sequences, 16, chunk),
                           options.seqLength + 1 - options.objective.rollouts.maxTokens);
  }
}

} // namespace

int64_t samplingBatchSizeOf(const CompileOptions &options) {
  const int64_t completions = options.globalBatchSize / options.parallel.dp;
  // Past these, a decode step is bound by arithmetic and gains nothing from more.
  const int64_t most = options.samplingBatchSize > 0 ? options.samplingBatchSize
                       : options.target.gpu          ? 256
                                                     : 64;
  const int64_t even = llvm::divideCeil(completions, llvm::divideCeil(completions, most));
  return llvm::alignTo(even, options.parallel.tp); // which may share a step's tokens
}

ModelTraits::ModelTraits(ModuleOp model) : takesImages(graph::modelFactsOf(model).images) {
  model.walk([&](Operation *op) {
    if (auto boundary = dyn_cast<graph::BoundaryOp>(op))
      width = std::max(width, graph::columnsOf(graph::shapeOf(boundary)));
    if (auto input = dyn_cast<graph::InputOp>(op)) {
      hasDropout |= input.getStream() && !graph::generates(op);
      followsLengths |= input.getName() == "sequence_lengths";
    }
    if (auto attention = dyn_cast<graph::AttentionOp>(op)) {
      hasWindow |= attention.getSettings().getWindow() > 0;
      dropsScores |= static_cast<bool>(attention.getRandom());
      keySize = graph::shapeOf(attention.getKey()).back();
      valueSize = graph::shapeOf(attention.getValue()).back();
    }
    if (auto experts = dyn_cast<graph::ExpertsOp>(op))
      expertsPerChosen =
          graph::shapeOf(experts.getDown()).front() / graph::shapeOf(experts.getIds()).back();
    if (auto matmul = dyn_cast<graph::MatmulOp>(op))
      isInputMajor |= !matmul.getTransposeRhs();
    hasExperts |= isa<graph::ExpertsOp>(op);
    hasScans |= isa<graph::ScanOp, graph::DeltaRuleOp, graph::ConvolutionOp>(op);
    compresses |= isa<graph::CompressOp>(op);
  });
}

std::vector<int64_t> microBatchSizes(const CompileOptions &options, const ModelTraits &model) {
  // A pipeline's bubble shrinks with the count of micro-batches, and images fill a device alone.
  if (options.parallel.pp > 1 || model.takesImages)
    return {1};
  int64_t perRank = options.globalBatchSize / options.parallel.dp;
  int64_t sequenceTokens = options.objective.sideCount() * options.seqLength;
  int64_t wanted = fullSpeedTokens(options, model) * options.parallel.cp;
  // Each micro-batch that a group of completions lies in computes its prompt.
  if (const models::Rollouts &own = options.objective.rollouts;
      own.generations > 1 && sharesPrompts(options, model))
    wanted =
        std::clamp(options.seqLength + (own.generations - 1) * own.maxTokens, wanted, 2 * wanted);
  std::vector<int64_t> sizes = {1};
  for (int64_t size = 2;
       size <= std::min(perRank, wanted) && sizes.front() * sequenceTokens < wanted; ++size)
    if (perRank % size == 0 && size * sequenceTokens <= 4 * wanted &&
        (options.objective.task == Task::Pretrain ||
         liesEndToEnd(options, model, size) == liesEndToEnd(options, model, 1)))
      sizes.insert(sizes.begin(), size);
  return sizes;
}

models::BatchShape paddedShapeOf(const CompileOptions &options) {
  return {.batchSize = options.microBatchSize * options.parallel.dp * options.objective.sideCount(),
          .length = options.seqLength,
          .sequence = options.seqLength,
          .pairsInStep = options.globalBatchSize * pairsPerSequence(options)};
}

models::BatchShape batchShapeOf(const CompileOptions &options, const ModelTraits &model) {
  const codegen::Target &target = options.target;
  Task task = options.objective.task;
  int64_t size = options.microBatchSize, sides = options.objective.sideCount();
  models::BatchShape shape = paddedShapeOf(options);
  addCaches(shape, options);
  if (task == Task::Pretrain ||
      (task != Task::Generate && !model.takesImages && !liesEndToEnd(options, model, size)))
    return shape;
  shape.counted = !target.gpu || target.gpu->hasGemmLibrary; // a generated matmul takes all rows
  if (task == Task::Generate)
    return shape;
  // Ranks that share a sequence would have to exchange its tokens, and the first would get them
  // all.
  shape.gathersTargets = shape.counted && options.parallel.cp == 1;
  if (model.takesImages)
    return shape;
  int64_t perRank = options.globalBatchSize / options.parallel.dp;
  shape.batchSize = options.parallel.dp;
  shape.length = size * sides * options.seqLength;
  shape.slots = sides * std::max(size * pairsPerSequence(options), std::min(perRank, usualSlots));
  shape.hasLongSpans = sharesPrompts(options, model);
  return shape;
}

std::unique_ptr<schema::BatchingT> describeBatching(const CompileOptions &options,
                                                    const ModelTraits &model) {
  models::BatchShape shape = batchShapeOf(options, model);
  const Parallelism &parallel = options.parallel;
  auto batching = std::make_unique<schema::BatchingT>();
  batching->slots = shape.slots;
  batching->pairs_per_row = pairsPerSequence(options);
  batching->shares_prompts = shape.hasLongSpans;
  // A GPU captures a graph for each length, and its generated attention works in tiles.
  batching->granule = options.target.gpu ? 128 : 1;
  // Short micro-batches keep a pipeline busy, and touch less of a CPU's memory.
  bool prefersShort = shape.gathersTargets && options.objective.rollouts.generations == 1 &&
                      (parallel.pp > 1 || !options.target.gpu) &&
                      (options.choosesMicroBatch || options.microBatchSize == 1);
  batching->fill_tokens = prefersShort ? fullSpeedTokens(options, model) : shape.length;
  return batching;
}

} // namespace lfc
